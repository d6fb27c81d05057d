"""A broker connection that never blocks its caller, reconnects and has bounded queues."""

import logging
import secrets
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from clf_runtime.errors import get_first_line, require_extra
from clf_runtime.sinks.mqtt_topics import OFFLINE, Broker

with require_extra("mqtt"):
    from paho.mqtt.client import Client, MQTTMessageInfo
    from paho.mqtt.enums import CallbackAPIVersion
    from paho.mqtt.reasoncodes import ReasonCode

logger = logging.getLogger("edgeclf")

_KEEPALIVE_SECONDS = 15
_RECONNECT_DELAY_RANGE_SECONDS = (1, 5)
_CLOSE_TIMEOUT_SECONDS = 1
_MAX_QUEUED_MESSAGE_COUNT = 10_000
_MAX_TOPIC_BYTES = 65_535


class MqttConnection:
    """Callbacks run on the network thread. `on_message` gets a topic, payload and retain flag."""

    def __init__(
        self,
        broker: Broker,
        will_topic: str,
        on_connect: Callable[[], None],
        on_message: Callable[[str, bytes, bool], None],
    ) -> None:
        # Random, because cloned boards share their host name, machine id and configuration.
        self.client_id = f"edgeclf{secrets.token_hex(8)}"
        self._broker, self._will_topic, self._on_connect = broker, will_topic, on_connect
        self._error_message: str | None = None
        self._is_closing = self._has_skipped_topic = False
        self._queued_count = 0
        client = self._client = Client(CallbackAPIVersion.VERSION2, self.client_id)
        if broker.user is not None:
            client.username_pw_set(broker.user, broker.password)
        if broker.has_tls:
            client.tls_set()
        client.will_set(will_topic, OFFLINE, qos=1, retain=True)
        client.reconnect_delay_set(*_RECONNECT_DELAY_RANGE_SECONDS)
        client.max_queued_messages_set(_MAX_QUEUED_MESSAGE_COUNT)  # Applies only to QoS 1.
        client.max_inflight_messages_set(0)  # With a limit, QoS 0 messages overtake QoS 1 messages.
        client.on_connect, client.on_disconnect = self._receive_connack, self._log_disconnection
        client.on_message = lambda _client, _userdata, message: on_message(
            message.topic, bytes(message.payload), message.retain
        )
        # paho calls this inside its exception handler, and does not pass the exception.
        client.on_connect_fail = lambda *_: self._log_error(
            get_first_line(sys.exc_info()[1] or OSError())
        )

    def start(self) -> None:
        self._client.connect_async(self._broker.host, self._broker.port, _KEEPALIVE_SECONDS)
        self._client.loop_start()

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected()

    @property
    def is_writable(self) -> bool:
        """Callers check this before each batch of messages, which bounds the send queue."""
        is_full = self._queued_count >= _MAX_QUEUED_MESSAGE_COUNT and self._client.want_write()
        return self.is_connected and not is_full

    def subscribe(self, topic_filters: Sequence[str]) -> None:
        """The broker sends the matching retained messages again on each call."""
        self._client.subscribe([(topic_filter, 0) for topic_filter in topic_filters])

    def publish_messages(self, messages: dict[str, str], retain: bool = True) -> None:
        """Use QoS 0, so that no message is resent after a reconnection, over a newer state."""
        for topic, payload in messages.items():
            self._publish_message(topic, payload, 0, retain)

    def clear_topic(self, topic: str) -> None:
        """Delete the retained message of `topic`, on the next connection if there is none now."""
        self._publish_message(topic, "", 1, retain=True)

    def close(self, publish_will: bool) -> None:
        """Wait at most `_CLOSE_TIMEOUT_SECONDS` for the broker to acknowledge the will."""
        self._is_closing = True
        if publish_will and (delivery := self._publish_message(self._will_topic, OFFLINE, 1, True)):
            with suppress(RuntimeError, ValueError):  # Not connected, or the queue is full.
                delivery.wait_for_publish(_CLOSE_TIMEOUT_SECONDS)
        self._client.disconnect()

    def _publish_message(
        self, topic: str, payload: str, qos: int, retain: bool
    ) -> MQTTMessageInfo | None:
        if len(topic.encode()) > _MAX_TOPIC_BYTES:
            if not self._has_skipped_topic:
                logger.warning("skipping topic %.80r: over %d bytes", topic, _MAX_TOPIC_BYTES)
            self._has_skipped_topic = True
            return None
        self._queued_count = self._queued_count + 1 if self._client.want_write() else 1
        return self._client.publish(topic, payload.encode(errors="replace"), qos, retain)

    def _receive_connack(
        self, _client: Client, _userdata: Any, _flags: Any, reason: ReasonCode, _properties: Any
    ) -> None:
        if reason.is_failure:
            self._log_error(f"connection refused ({reason}); check the user and password")
            return
        self._error_message = None
        self._on_connect()
        logger.info("publishing to %s under %s/", self._broker, self._broker.prefix)

    def _log_disconnection(self, *_: Any) -> None:
        if not self._is_closing and self._error_message is None:
            self._log_error("connection closed")

    def _log_error(self, message: str) -> None:
        if message != self._error_message:
            logger.warning("cannot reach %s, retrying: %s", self._broker, message)
        self._error_message = message
