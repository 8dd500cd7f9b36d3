"""A backend with a field of its own, which shows who wrote each entry."""

import sys

from discovery import Registration
from discovery.backends.native import NativeBackend


class ColouredRegistration(Registration, frozen=True, kw_only=True):
    colour: str


class ColouredBackend(NativeBackend):
    def register_all(self, registrations):
        writer = "keeper" if "keeper" in sys.argv[0] else "worker"
        super().register_all(
            [each.replace(metadata={"written_by": writer, "colour": each.colour}) for each in registrations]
        )
