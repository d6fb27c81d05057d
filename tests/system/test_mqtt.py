import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import jinja2
import numpy as np
import pytest
from paho.mqtt import publish

from clf_runtime.live.pipeline import LivePipeline
from clf_runtime.live.view import FrameResult, View, get_host_name
from clf_runtime.prediction import Prediction
from clf_runtime.sinks import mqtt_connection
from clf_runtime.sinks.mqtt import MqttPublisher
from clf_runtime.sinks.mqtt_topics import Broker
from tests.support import (
    MODEL_PATH,
    REPOSITORY_ROOT,
    build_command,
    make_test_image,
    run_module,
    start_process,
    wait_until,
    write_video,
)
from tests.system.mqtt_support import (
    create_multi_label_options,
    find_free_port,
    get_latest_payload,
    record_payloads,
    start_broker,
)

pytestmark = pytest.mark.system

PASSWORD = "s3cret/#@?"
ONLINE_STATES = {"gate": "red", "a/+#": "blue"}
OFFLINE_STATES = dict.fromkeys(ONLINE_STATES, "unavailable")


@pytest.fixture
def port():
    return find_free_port()


@pytest.fixture
def two_view_command():
    write_video(Path("a.avi"), [np.hstack([make_test_image("red"), make_test_image("blue")])] * 10)
    Path("c.toml").write_text(f"""camera = "a.avi"
model = "{MODEL_PATH}"
novelty-limit = inf
views.gate.roi = [0, 0, 0.5, 1]
views."a/+#".roi = [0.5, 0, 0.5, 1]
""")
    return build_command("clf_runtime", "--config", "c.toml", "--changes")


def list_sensors(payloads, component):
    topics = [topic for topic in list(payloads) if topic.startswith(f"homeassistant/{component}/")]
    return [json.loads(text) for topic in topics if (text := get_latest_payload(payloads, topic))]


def get_sensor_states(payloads):
    """Derive each sensor's state from its discovery message, as Home Assistant does."""
    states = {}
    for sensor in list_sensors(payloads, "sensor"):
        topics = [entry["topic"] for entry in sensor["availability"]]
        is_available = all(get_latest_payload(payloads, topic) == "online" for topic in topics)
        value = get_latest_payload(payloads, sensor["state_topic"])
        state = jinja2.Template(sensor["value_template"]).render(value=value)
        states[sensor["device"]["name"]] = state if is_available else "unavailable"
    return states


def wait_for_states(payloads, expected_states):
    wait_until(lambda: get_sensor_states(payloads) == expected_states)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_retained_state_is_available_until_the_process_stops(port, two_view_command, signal_number):
    command = [*two_view_command, "--mqtt", f"mqtt://127.0.0.1:{port}/home/x"]
    with start_broker(port), start_process(command) as process:
        process.stdout_reader.wait_for_match("blue")
        with record_payloads(port) as payloads:
            wait_for_states(payloads, ONLINE_STATES)
            assert json.loads(payloads["home/x/gate/attributes"][-1])["view"] == "gate"
            assert payloads["home/x/a%2F%2B%23/state"][-1] == "blue"
        process.send_signal(signal_number)
        with record_payloads(port) as payloads:
            wait_for_states(payloads, OFFLINE_STATES)


def test_state_is_republished_on_each_connection(port, two_view_command):
    with start_process([*two_view_command, "--mqtt", f"mqtt://127.0.0.1:{port}"]) as process:
        process.stdout_reader.wait_for_match("blue")
        for _ in range(2):
            with start_broker(port), record_payloads(port) as payloads:
                wait_for_states(payloads, ONLINE_STATES)


def test_view_is_offline_while_its_camera_is_lost(port, two_view_command):
    command = [*two_view_command, "--mqtt", f"mqtt://127.0.0.1:{port}"]
    with start_broker(port), record_payloads(port) as payloads, start_process(command):
        wait_for_states(payloads, ONLINE_STATES)
        Path("a.avi").rename("moved.avi")
        wait_for_states(payloads, OFFLINE_STATES)
        Path("moved.avi").rename("a.avi")
        wait_for_states(payloads, ONLINE_STATES)


def test_renaming_a_view_removes_its_previous_sensor(port, two_view_command):
    command = [*two_view_command, "--mqtt", f"mqtt://127.0.0.1:{port}", "--serve", "--port", "0"]
    with start_broker(port), record_payloads(port) as payloads, start_process(command) as process:
        url = process.stderr_reader.wait_for_match(r"serving on (\S+)/")[1]
        wait_for_states(payloads, ONLINE_STATES)
        httpx.put(f"{url}/views?view=gate&name=door&x=0&y=0&width=0.5&height=1")
        wait_for_states(payloads, {"door": "red", "a/+#": "blue"})


@pytest.mark.parametrize(
    ("password", "is_trusted", "expected_notice"),
    [(PASSWORD, True, "publishing"), ("s3cret", True, "refused"), (PASSWORD, False, "certificate")],
)
def test_tls_login_result_is_logged_without_the_password(
    port, two_view_command, password, is_trusted, expected_notice
):
    subprocess.run(["mosquitto_passwd", "-c", "-b", "passwords", "me", PASSWORD], check=True)
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=broker"
    subprocess.run(
        ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True
    )
    environment = os.environ | {"CLF_MQTT": f"mqtts://me:{password}@127.0.0.1:{port}"}
    if is_trusted:
        environment["SSL_CERT_FILE"] = "cert.pem"
    with (
        start_broker(port, "password_file passwords", "certfile cert.pem", "keyfile key.pem"),
        start_process(two_view_command, env=environment) as process,
    ):
        stderr_reader = process.stderr_reader
        stderr_reader.wait_for_match(expected_notice)
        process.stdout_reader.wait_for_match("blue")
        process.terminate()
        assert process.wait(20) == 0
        stderr_lines = stderr_reader.consumed_lines + stderr_reader.read_remaining()
        assert "s3cret" not in "".join(stderr_lines)


def test_each_label_of_a_multi_label_model_is_a_binary_sensor(port):
    options = create_multi_label_options(["r", "g/+", "b"])
    command = build_command("clf_runtime", *options, "--mqtt", f"127.0.0.1:{port}")

    def get_binary_states(payloads):
        return {
            sensor["name"]: get_latest_payload(payloads, sensor["state_topic"])
            for sensor in list_sensors(payloads, "binary_sensor")
        }

    with start_broker(port), record_payloads(port) as payloads, start_process(command):
        wait_until(lambda: get_binary_states(payloads) == {"r": "ON", "g/+": "ON", "b": "OFF"})
        wait_until(lambda: list(get_sensor_states(payloads).values()) == ["r,g/+"])


def test_shelf_example_publishes_only_real_state_transitions(port):
    subprocess.run([sys.executable, REPOSITORY_ROOT / "examples/draw_shelf.py", "."], check=True)
    assert run_module("clf_train", "bottles", "--arch", "convnet", "--size", 32).returncode == 0
    assert run_module("clf_export").returncode == 0
    arguments = ("--config", "edgeclf.toml", "--port", 0, "--mqtt", f"mqtt://127.0.0.1:{port}")
    command = build_command("clf_runtime", *arguments)
    with start_broker(port), record_payloads(port) as payloads, start_process(command):
        wait_until(lambda: len(payloads.get("edgeclf/middle/state", [])) == 3, 60)
        states = [payloads[f"edgeclf/{view}/state"] for view in ("left", "middle", "right")]
        assert states == [["present", "absent", "present"]] * 2 + [["present", "absent"]]


def list_labels(payloads):
    """Return the labels that have a state, and those that have a discovery message."""
    topics = [
        topic for topic in list(payloads) if "/labels/" in topic and "/heartbeat/" not in topic
    ]
    labels = {topic.rpartition("/")[2] for topic in topics if get_latest_payload(payloads, topic)}
    return labels, {sensor["name"] for sensor in list_sensors(payloads, "binary_sensor")}


def test_restart_clears_the_topics_of_removed_labels(port):
    command = build_command("clf_runtime", "--mqtt", f"127.0.0.1:{port}")
    with start_broker(port), record_payloads(port) as payloads:
        for labels in (["r", "g", "b"], ["r", "green", "b"]):
            with start_process(command + create_multi_label_options(labels)):
                wait_until(lambda labels=labels: list_labels(payloads) == ({*labels}, {*labels}))
        with start_process([*command, "--camera", "a.avi", "--model", MODEL_PATH]):
            wait_until(lambda: list_labels(payloads) == (set(), set()))


@contextmanager
def start_publisher(port, *view_names):
    views = [View(0, name=name) for name in view_names]
    broker, trigger_view = Broker.from_url(f"127.0.0.1:{port}"), LivePipeline(False).trigger_view
    with closing(MqttPublisher(broker, views, trigger_view)) as publisher:
        yield publisher


def send_state(publisher, view_name, label):
    publisher(FrameResult(View(0, name=view_name), Prediction("camera", label), is_change=True))


def test_second_process_with_the_same_view_name_is_rejected_until_renamed(port, caplog):
    host_name = get_host_name()
    with (
        start_broker(port),
        record_payloads(port) as payloads,
        start_publisher(port, None) as first,
    ):
        send_state(first, None, "red")
        wait_for_states(payloads, {host_name: "red"})
        with start_publisher(port, None) as second:
            send_state(second, None, "blue")
            wait_until(lambda: "Name this view" in caplog.text)
        with start_publisher(port, None) as third:
            wait_until(lambda: caplog.text.count("Name this view") == 2)
            third.set_views([View(0, name="door")])
            send_state(third, "door", "green")
            wait_for_states(payloads, {host_name: "red", "door": "green"})
            assert payloads[f"edgeclf/{host_name}/state"] == ["red"]
            assert payloads[f"edgeclf/{host_name}/availability"] == ["online"]
            (topic,) = (topic for topic in list(payloads) if "/process-" in topic)
            assert "offline" not in payloads[topic]
        wait_for_states(payloads, {host_name: "red", "door": "unavailable"})
    assert "connection closed" not in caplog.text


def test_first_of_two_simultaneous_processes_owns_the_shared_view(port):
    with (
        start_broker(port),
        record_payloads(port) as payloads,
        start_publisher(port, "gate") as first,
        start_publisher(port, "gate", "door") as second,
    ):
        send_state(first, "gate", "red")
        send_state(second, "gate", "blue")
        send_state(second, "door", "blue")
        wait_for_states(payloads, {"gate": "red", "door": "blue"})
        assert payloads["edgeclf/gate/state"] == ["red"]


def test_label_too_long_for_a_topic_is_skipped(port, caplog):
    labels = ("cat", "x" * 70_000)
    view = SimpleNamespace(name="gate", classifier=SimpleNamespace(labels=labels))
    result = FrameResult(view, Prediction("camera", "cat", labels=("cat",)), is_change=True)
    with start_broker(port), record_payloads(port) as payloads:
        with start_publisher(port, "gate") as publisher:
            publisher(result)
            wait_for_states(payloads, {"gate": "cat"})
        assert caplog.text.count("skipping topic") == 1


def test_short_run_publishes_its_state(port):
    with start_broker(port), record_payloads(port) as payloads:
        with start_publisher(port, "gate") as publisher:
            wait_until(lambda: "edgeclf/gate/owner" in payloads)
            send_state(publisher, "gate", "red")
        wait_until(lambda: payloads.get("edgeclf/gate/state") == ["red"])
        wait_for_states(payloads, {"gate": "unavailable"})


def test_stalled_broker_bounds_the_queue_and_later_gets_the_current_state(port, monkeypatch):
    monkeypatch.setattr(mqtt_connection, "_MAX_QUEUED_MESSAGE_COUNT", 50)
    with start_broker(port) as broker, record_payloads(port) as payloads:
        with start_publisher(port, "gate") as publisher:
            send_state(publisher, "gate", "red")
            wait_for_states(payloads, {"gate": "red"})
            broker.send_signal(signal.SIGSTOP)
            for index in range(200):  # 60 MB, which exceeds the socket buffers.
                send_state(publisher, "gate", str(index).zfill(100_000))
                time.sleep(0.002)  # Lets the network thread fill those buffers.
            assert 0 < len(publisher._connection._client._out_packet) < 60
            send_state(publisher, "gate", "blue")
            broker.send_signal(signal.SIGCONT)
            wait_for_states(payloads, {"gate": "blue"})
            broker.send_signal(signal.SIGSTOP)  # `close` must return without an acknowledgement.
        broker.send_signal(signal.SIGCONT)


def test_trigger_gets_one_unretained_result(port, two_view_command):
    command = [*two_view_command, "--mqtt", f"mqtt://127.0.0.1:{port}", "--trigger-only"]
    base_topic = "edgeclf/a%2F%2B%23"
    with start_broker(port), record_payloads(port) as payloads:
        publish.single(f"{base_topic}/trigger", "old", 1, True, "127.0.0.1", port)
        with start_process(command):
            wait_until(lambda: f"{base_topic}/availability" in payloads)
            for request_id in ("x" * 201, "part-1"):
                publish.single(f"{base_topic}/trigger", request_id, 1, False, "127.0.0.1", port)
            wait_for_states(payloads, {"gate": "unavailable", "a/+#": "blue"})
            wait_until(lambda: len(payloads[f"{base_topic}/result"]) > 1)
            failure, record = map(json.loads, payloads[f"{base_topic}/result"])
            assert "request_id" in failure["error"]
            assert (record["request_id"], record["label"]) == ("part-1", "blue")
            with record_payloads(port) as later_payloads:
                wait_for_states(later_payloads, {"gate": "unavailable", "a/+#": "blue"})
                assert f"{base_topic}/result" not in later_payloads


def test_held_state_changes_only_the_attributes(port):
    def write_camera_video(image):
        write_video(Path("next.avi"), [image] * 5).replace("a.avi")

    def read_attributes():
        return json.loads(get_latest_payload(payloads, f"{base_topic}/attributes") or "{}")

    write_camera_video(make_test_image("red"))
    base_topic = f"edgeclf/{get_host_name()}"
    options = ["--camera=a.avi", "--unknown-policy=keep-state", f"--mqtt=127.0.0.1:{port}"]
    command = build_command("clf_runtime", "--model", MODEL_PATH, *options)
    with start_broker(port), record_payloads(port) as payloads, start_process(command):
        wait_until(read_attributes)
        write_camera_video(np.random.default_rng(0).integers(0, 255, (36, 48, 3), np.uint8))
        wait_until(lambda: read_attributes().get("held_state") == "red")
        assert read_attributes()["unknown"] and read_attributes()["reason"]
        write_camera_video(make_test_image("red"))
        wait_until(lambda: not read_attributes()["unknown"])
        assert "held_state" not in read_attributes() and payloads[f"{base_topic}/state"] == ["red"]
