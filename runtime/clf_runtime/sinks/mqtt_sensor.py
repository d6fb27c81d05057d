"""The MQTT messages of one view, and its claim to their topics."""

import json
import re
import time

from clf_runtime.live.view import FrameResult
from clf_runtime.prediction import Prediction
from clf_runtime.sinks.mqtt_connection import MqttConnection
from clf_runtime.sinks.mqtt_topics import OFFLINE, ONLINE, ViewTopics

CLAIM_TIMEOUT_SECONDS = 1

_CLAIM_PATTERN = re.compile(r"(active|pending) \d{20} edgeclf[0-9a-f]+")


class MqttSensor:
    """Holds a view's current messages, and publishes them only while it owns the view's topics.

    It sends a claim on each connection, and becomes the owner unless another process answers with
    a lower claim within `CLAIM_TIMEOUT_SECONDS`. A rejection is final, because a later takeover
    would switch the sensor to another camera. Not thread-safe.
    """

    def __init__(self, topics: ViewTopics, connection: MqttConnection) -> None:
        self.topics, self._connection = topics, connection
        self.is_owner = self.is_rejected = False
        self._claim_id = f"{time.time_ns():020d} {connection.client_id}"
        self._sync_deadline: float | None = None
        """The monotonic time at which to publish every message. Changes are deferred until then."""
        self._messages = topics.build_discovery() | {topics.availability: OFFLINE}
        """The retained payloads by topic."""
        self._heartbeats: dict[str, str] = {}
        self.held_state: str | None = None
        self._stale_topics: set[str] = set()
        """Label topics found on the broker, which are cleared unless the model has that label."""

    @property
    def needs_sync(self) -> bool:
        return self._sync_deadline is not None and not self.is_rejected

    def send_claim(self) -> None:
        if not self.is_rejected:
            self._defer_sync()
            self._publish_claim()

    def receive_claim(self, claim: str) -> bool:
        """Answer another process's `claim`. Return True if it rejects this sensor."""
        if self.is_rejected or not _CLAIM_PATTERN.fullmatch(claim) or self._claim_id in claim:
            return False
        if claim < self._format_claim():
            self.is_owner, self.is_rejected = False, True
            return True
        self._publish_claim()
        if claim.startswith("active"):  # That process has overwritten the retained messages.
            self._defer_sync()
        return False

    def add_retained_label_topic(self, topic: str) -> None:
        self._stale_topics.add(topic)
        if not self.needs_sync:
            self._clear_stale_topics()

    def update_state(self, result: FrameResult) -> bool:
        """Publish the state of `result`. Return True if it announces a new binary sensor."""
        topics, prediction, classifier = self.topics, result.prediction, result.view.classifier
        messages, states = topics.build_discovery(), {}
        if classifier and prediction.labels is not None:
            for label in classifier.labels:
                state = "ON" if label in prediction.labels else "OFF"
                if prediction.unknown:
                    state = "None"  # Home Assistant's payload for an unknown state.
                messages |= topics.build_discovery(label)
                states[topics.get_label_topic(label)] = state
        self.held_state = None
        has_new_sensor = not messages.keys() <= self._messages.keys()
        states[topics.state] = prediction.state or ""
        messages[topics.attributes] = json.dumps(prediction.to_record())
        self._heartbeats = {topics.get_heartbeat_topic(key): text for key, text in states.items()}
        self._messages.pop(topics.state, None)  # It is published even if it equals the last one.
        self._replace_messages(messages | states, ONLINE)
        return has_new_sensor

    def update_attributes(self, prediction: Prediction) -> None:
        """Publish the record that starts or ends a held state, and leave the state as it is."""
        self.held_state = prediction.held_state
        attributes = {self.topics.attributes: json.dumps(prediction.to_record())}
        self._replace_messages(
            self._messages | attributes, self._messages[self.topics.availability]
        )

    def publish_result(self, prediction: Prediction) -> None:
        if not self.is_rejected and self._connection.is_writable:
            message = {self.topics.result: json.dumps(prediction.to_record())}
            self._connection.publish_messages(message, retain=False)

    def set_offline(self) -> None:
        self._replace_messages(self._messages, OFFLINE)

    def publish_if_due(self) -> bool:
        """Publish every message if the sync deadline has passed. Return True if it did."""
        deadline = self._sync_deadline
        if deadline is None or self.is_rejected or time.monotonic() < deadline:
            return False
        if not self._connection.is_writable:
            return False
        self.is_owner, self._sync_deadline = True, None
        self._publish_changes(self._messages)
        return True

    def publish_heartbeats(self) -> None:
        if self._can_publish() and self._messages[self.topics.availability] == ONLINE:
            self._connection.publish_messages(self._heartbeats, retain=False)

    def clear_topics(self) -> None:
        if self.is_owner:
            for topic in [*self._messages, *self._stale_topics]:
                self._connection.clear_topic(topic)

    def _replace_messages(self, messages: dict[str, str], availability: str) -> None:
        previous = self._messages
        self._messages = messages | {self.topics.availability: availability}
        if not self.is_rejected:
            self._stale_topics |= previous.keys() - self._messages.keys()
        if self._can_publish():
            self._publish_changes(
                {key: text for key, text in self._messages.items() if previous.get(key) != text}
            )
        elif not self.needs_sync:
            self._defer_sync()

    def _publish_changes(self, changes: dict[str, str]) -> None:
        """Publish availability last, so that a view is never online with an earlier state."""
        topic = self.topics.availability
        self._clear_stale_topics()
        self._connection.publish_messages({key: changes[key] for key in changes if key != topic})
        if self._messages[topic] == ONLINE:
            self._connection.publish_messages(self._heartbeats, retain=False)
        if topic in changes:
            self._connection.publish_messages({topic: changes[topic]})

    def _clear_stale_topics(self) -> None:
        # The labels are known from the first state on. Until then, the view is offline.
        if self.is_owner and self._heartbeats:
            for topic in sorted(self._stale_topics - self._messages.keys()):
                self._connection.clear_topic(topic)
            self._stale_topics.clear()

    def _can_publish(self) -> bool:
        return self.is_owner and not self.needs_sync and self._connection.is_writable

    def _defer_sync(self) -> None:
        self._sync_deadline = time.monotonic() + CLAIM_TIMEOUT_SECONDS

    def _format_claim(self) -> str:
        """In string order, an owner precedes a claimant, and then the earlier start time wins."""
        return f"{'active' if self.is_owner else 'pending'} {self._claim_id}"

    def _publish_claim(self) -> None:
        if self._connection.is_writable:
            self._connection.publish_messages({self.topics.owner: self._format_claim()}, False)
