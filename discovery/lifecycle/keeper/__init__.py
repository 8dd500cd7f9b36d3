"""Workers come and go, so a process of its own holds their server's one entry."""
