import os

from celery import Celery
from celery.signals import worker_ready

from discovery.integrations.requests import LoadBalancedSession

folder = os.environ["APP_FOLDER"]
app = Celery(broker="filesystem://")
app.conf.broker_transport_options = {
    "polling_interval": 0.1,
    **dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], folder),
}
session = LoadBalancedSession()
URL = f"http://{os.environ['DISCOVERY_NAME']}/"
session.get(URL)  # so that there are threads and connections to inherit


@app.task
def call():
    os.write(1, b"answered by %d in %d\n" % (session.get(URL).json()["pid"], os.getpid()))
    call.apply_async()


@worker_ready.connect
def begin(**_):
    call.delay()
