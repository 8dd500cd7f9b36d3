import os

from django.http import JsonResponse
from django.urls import path

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = __name__
WSGI_APPLICATION = "django_app.app"
DISCOVERY_METADATA = {"framework": "django"}

urlpatterns = [path("", lambda request: JsonResponse({"pid": os.getpid()}))]
