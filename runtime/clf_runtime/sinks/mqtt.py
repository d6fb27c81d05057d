"""Publishes each view as a sensor to an MQTT broker."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from clf_runtime.errors import OptionError
from clf_runtime.live.view import FrameResult, View, get_host_name
from clf_runtime.prediction import Prediction
from clf_runtime.sinks.mqtt_connection import MqttConnection
from clf_runtime.sinks.mqtt_sensor import CLAIM_TIMEOUT_SECONDS, MqttSensor
from clf_runtime.sinks.mqtt_topics import (
    HEARTBEAT_INTERVAL_SECONDS,
    OFFLINE,
    ONLINE,
    Broker,
    ProcessTopics,
    ViewTopics,
)

logger = logging.getLogger("edgeclf")

_POLL_INTERVAL_SECONDS = 0.25
# Home Assistant subscribes to a sensor's heartbeat topic only after its discovery message.
_DISCOVERY_DELAY_SECONDS = 1


class MqttPublisher:
    """Never blocks on the broker. One that is down or slow later gets only the current state."""

    def __init__(
        self,
        broker: Broker,
        views: Sequence[View],
        trigger_view: Callable[[View, str], Future[Prediction]],
    ) -> None:
        self._broker, self._trigger_view = broker, trigger_view
        self._views: dict[str, View] = {}
        self._topics = ProcessTopics(broker.prefix, [view.name for view in views])
        self._condition = threading.Condition()
        self._sensors: dict[str, MqttSensor] = {}
        self._heartbeat_deadline = 0.0
        self._is_closed = False
        self._connection = MqttConnection(
            broker, self._topics.availability, self._send_all_claims, self._receive_message
        )
        self._host_name = get_host_name()
        self.set_views(views)
        self._connection.start()
        threading.Thread(target=self._run_timers, daemon=True).start()

    def set_views(self, views: Sequence[View]) -> None:
        """Announce new views, and clear the topics of removed views."""
        with self._condition:
            self._views = {view.name or self._host_name: view for view in views}
            for removed_name in self._sensors.keys() - self._views.keys():
                self._sensors.pop(removed_name).clear_topics()
            new_sensors = {
                name: MqttSensor(ViewTopics(self._topics, name), self._connection)
                for name in self._views
                if name not in self._sensors
            }
            self._sensors |= new_sensors
            self._send_claims(list(new_sensors.values()))

    def __call__(self, result: FrameResult) -> None:
        prediction, name = result.prediction, result.view.name or self._host_name
        if (sensor := self._sensors.get(name)) is None:
            return
        if not (
            result.is_change or (prediction.label and prediction.held_state != sensor.held_state)
        ):
            return
        with self._condition:
            if self._is_closed or name not in self._sensors:
                return
            if not result.is_change:
                sensor.update_attributes(prediction)
            elif prediction.event == "lost":
                sensor.set_offline()
            elif prediction.label is not None and sensor.update_state(result):
                self._advance_heartbeat()

    def close(self) -> None:
        """Publish `offline` and disconnect. Each wait for the broker has a timeout."""
        with self._condition:
            if self._connection.is_writable:  # A short run ends before its claims are settled.
                self._condition.wait_for(
                    lambda: not self._has_pending_sync(),
                    CLAIM_TIMEOUT_SECONDS + 2 * _POLL_INTERVAL_SECONDS,
                )
            self._is_closed = True
            for sensor in self._sensors.values():
                sensor.set_offline()
            has_owned_view = self._has_owned_view()
        self._connection.close(publish_will=has_owned_view)

    def _run_timers(self) -> None:
        with self._condition:
            while not self._is_closed:
                if sum(sensor.publish_if_due() for sensor in self._sensors.values()):
                    self._publish_online()
                    self._advance_heartbeat()
                    self._condition.notify_all()
                if time.monotonic() >= self._heartbeat_deadline:
                    self._heartbeat_deadline = time.monotonic() + HEARTBEAT_INTERVAL_SECONDS
                    for sensor in self._sensors.values():
                        sensor.publish_heartbeats()
                    self._publish_online()  # For a user whom the broker forbids to subscribe.
                self._condition.wait(_POLL_INTERVAL_SECONDS)

    def _advance_heartbeat(self) -> None:
        deadline = time.monotonic() + _DISCOVERY_DELAY_SECONDS
        self._heartbeat_deadline = min(self._heartbeat_deadline, deadline)

    def _has_owned_view(self) -> bool:
        return any(sensor.is_owner for sensor in self._sensors.values())

    def _has_pending_sync(self) -> bool:
        return any(sensor.needs_sync for sensor in self._sensors.values())

    def _publish_online(self) -> None:
        if self._is_closed or self._has_pending_sync():
            return
        if self._has_owned_view() and self._connection.is_writable:
            self._connection.publish_messages({self._topics.availability: ONLINE})

    def _send_claims(self, sensors: Sequence[MqttSensor]) -> None:
        if sensors and self._connection.is_connected:
            self._connection.subscribe(self._topics.subscriptions)
        for sensor in sensors:
            sensor.send_claim()

    def _send_all_claims(self) -> None:
        with self._condition:
            self._send_claims(list(self._sensors.values()))

    def _start_trigger(self, view: View, sensor: MqttSensor, request_id: str) -> None:
        def publish_result(future: Future[Prediction]) -> None:
            with self._condition:
                sensor.publish_result(future.result())

        try:
            self._trigger_view(view, request_id).add_done_callback(publish_result)
        except OptionError as error:
            sensor.publish_result(Prediction("trigger", error=str(error), view=view.name))

    def _receive_message(self, topic: str, payload: bytes, is_retained: bool) -> None:
        text, rejected_name = payload.decode(errors="replace"), None
        with self._condition:
            if self._is_closed:
                return
            if topic == self._topics.availability and text == OFFLINE:
                self._publish_online()  # The last will of an earlier run, or of a duplicate.
            for name, sensor in self._sensors.items():
                if is_retained and sensor.topics.is_label_topic(topic):
                    sensor.add_retained_label_topic(topic)
                elif not is_retained and topic == sensor.topics.trigger and not sensor.is_rejected:
                    self._start_trigger(self._views[name], sensor, text)
                elif (
                    not is_retained and topic == sensor.topics.owner and sensor.receive_claim(text)
                ):
                    rejected_name = name
        if rejected_name is not None:
            logger.warning(
                "view %r is not published, because another process publishes that name under %s/ "
                "on %s. Name this view with [views.NAME] in --config, or change the --mqtt prefix",
                rejected_name,
                self._broker.prefix,
                self._broker,
            )
