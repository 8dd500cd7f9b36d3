import functools
import os

from custom_backend import ColouredBackend, ColouredRegistration

from discovery import config
from discovery.integrations.wsgi import DiscoveryMiddleware
from discovery.url import RegistryUrl

settings = config.load().settings
app = DiscoveryMiddleware(
    lambda environ, start_response: [],
    url=ColouredBackend(RegistryUrl.parse(os.environ["DISCOVERY_URL"], settings), settings),
    registration=functools.partial(ColouredRegistration, colour="green"),
)
