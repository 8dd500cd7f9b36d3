import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples" / "shop" / "demo.py"


def test_the_demo_loses_no_call(spawn):
    demo = spawn(sys.executable, DEMO)
    try:
        assert demo.wait(150) == 0
    finally:
        demo.popen.terminate()  # lets it stop the apps, which are in process groups of their own
        demo.wait(60)
    assert "0 of 600 calls failed" in demo.output
