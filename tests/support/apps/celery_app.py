import os

from celery import Celery
from celery.signals import worker_ready

from discovery.integrations.requests import LoadBalancedSession

# The main process is its own producer: kombu's filesystem broker can read a message before it is written.
app = Celery(broker="memory://", broker_transport_options={"polling_interval": 0.1})
session = LoadBalancedSession()
URL = f"http://{os.environ['DISCOVERY_NAME']}/"
session.get(URL)  # so that there are threads and connections to inherit


@app.task
def call():
    os.write(1, b"answered by %d in %d\n" % (session.get(URL).json()["pid"], os.getpid()))


@worker_ready.connect
def begin(sender, **_):
    sender.timer.call_repeatedly(0.1, call.delay)
