"""A Django project's wsgi.py, asgi.py and manage.py in one."""

import os
import sys

os.environ["DJANGO_SETTINGS_MODULE"] = "django_settings"

from django.core.asgi import get_asgi_application
from django.core.management import execute_from_command_line
from django.core.wsgi import get_wsgi_application

from discovery.integrations.django import with_discovery

if __name__ == "__main__":
    execute_from_command_line(sys.argv)
else:
    app = with_discovery(get_asgi_application() if "APP_ASGI" in os.environ else get_wsgi_application())
