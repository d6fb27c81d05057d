import subprocess
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import MODEL_PATH, make_test_image, start_server, wait_until, write_video

pytestmark = pytest.mark.system

VIEW_NAME = 'gate "é"} \\'


def test_metrics_pass_promtool_and_follow_the_camera():
    def read_value(name, **labels):
        text = httpx.get(f"{url}/metrics").text
        samples = (
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        )
        values = {
            sample.name: sample.value
            for sample in samples
            if sample.labels == {"view": VIEW_NAME, **labels}
        }
        return values.get(f"edgeclf_{name}")

    def check_with_promtool():
        text = httpx.get(f"{url}/metrics").text
        assert all(line.startswith(("# ", "edgeclf_")) for line in text.splitlines())
        subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)

    video_path = write_video(Path("a.avi"), [make_test_image("red")] * 5)
    Path("c.toml").write_text(f"camera = 'a.avi'\ntrigger-only = true\n[views.'{VIEW_NAME}']\n")
    with start_server("--config", "c.toml", "--model", MODEL_PATH) as (url, _):
        wait_until(lambda: read_value("camera_up") == 1)
        for _ in range(3):
            httpx.post(f"{url}/trigger")
        wait_until(lambda: read_value("trigger_latency_seconds_count") == 3)
        assert read_value("predictions_total", outcome="known") == 3
        assert read_value("predictions_total", outcome="unknown") == 0
        assert read_value("prediction_latency_seconds_bucket", le="+Inf") == 3
        assert read_value("view_state", state="red") == 1
        check_with_promtool()
        video_path.unlink()
        wait_until(lambda: read_value("camera_up") == 0 and read_value("frame_age_seconds") > 1)
        assert read_value("view_state", state="red") is None
        check_with_promtool()
