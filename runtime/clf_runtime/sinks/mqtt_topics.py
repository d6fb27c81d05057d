"""The broker URL, the topic names and the Home Assistant discovery messages."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from urllib.parse import quote, unquote, urlsplit

from clf_runtime.errors import OptionError
from clf_runtime.live.view import get_host_name
from clf_runtime.urls import split_url

ONLINE, OFFLINE = "online", "offline"
HEARTBEAT_INTERVAL_SECONDS = 5

_EXPIRE_AFTER_SECONDS = 30
_BINARY_SENSOR_PREFIX = "homeassistant/binary_sensor"
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_PLANE_NONCHARACTERS = "".join(
    chr(plane << 16 | offset) for plane in range(17) for offset in (0xFFFE, 0xFFFF)
)
# Wildcards, separators, and the characters for which a broker drops the connection.
_RESERVED_CHARACTERS = re.compile(
    f"[/+#%\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_PLANE_NONCHARACTERS}]"
)
# Home Assistant treats these two payloads as a missing state, so such a class name is quoted.
# It also replaces a state of over 255 characters with `unknown`, so that is truncated.
_VALUE_TEMPLATE = (
    """{{ '"' ~ value ~ '"' if value in ['None', 'unavailable'] """
    """else value | truncate(255, true, '...', 0) }}"""
)


@dataclass(frozen=True)
class Broker:
    host: str
    port: int
    prefix: str
    has_tls: bool
    user: str | None = field(repr=False)
    password: str | None = field(repr=False)

    def __str__(self) -> str:
        return f"the MQTT broker at {self.host}:{self.port}"

    @classmethod
    def from_url(cls, url: str) -> "Broker":
        """Errors do not quote `url`, or any part of it, because it may contain a password."""
        scheme, user, password, location = split_url(url if "://" in url else f"mqtt://{url}")
        authority, _, prefix = location.partition("/")
        try:
            address = urlsplit(f"//{authority}")
            host, port = address.hostname, address.port or _DEFAULT_PORTS[scheme]
            if not host or scheme not in _DEFAULT_PORTS or not host.encode("idna"):
                raise ValueError
        except (ValueError, KeyError):
            raise OptionError(
                "--mqtt must be mqtt://[USER:PASSWORD@]HOST[:PORT][/PREFIX], or mqtts:// for TLS"
            ) from None
        prefix = prefix.strip("/") or "edgeclf"
        if prefix.startswith("$") or _RESERVED_CHARACTERS.search(prefix.replace("/", "")):
            raise OptionError(
                "the --mqtt prefix must not start with $ or contain +, #, %, "
                "a control character or a Unicode noncharacter"
            )
        credentials = (None if value is None else unquote(value) for value in (user, password))
        return cls(host, port, prefix, scheme == "mqtts", *credentials)


class ProcessTopics:
    """Processes may share a `prefix`, so the process id is a hash of the initial `view_names`."""

    def __init__(self, prefix: str, view_names: Sequence[str | None]) -> None:
        self.prefix = prefix
        sorted_names = sorted(name or "" for name in view_names)
        process_id = _compute_hash(get_host_name(), prefix, *sorted_names)
        self.availability = f"{prefix}/process-{process_id}/availability"
        self.subscriptions = [
            self.availability,
            f"{prefix}/+/owner",
            f"{prefix}/+/trigger",
            f"{prefix}/+/labels/+",
            f"{_BINARY_SENSOR_PREFIX}/+/config",
        ]


class ViewTopics:
    def __init__(self, process_topics: ProcessTopics, name: str) -> None:
        self.name, self._process_availability = name, process_topics.availability
        self._base = f"{process_topics.prefix}/{_encode_topic_level(name)}"
        self.state, self.attributes = f"{self._base}/state", f"{self._base}/attributes"
        self.availability, self.owner = f"{self._base}/availability", f"{self._base}/owner"
        self.trigger, self.result = f"{self._base}/trigger", f"{self._base}/result"
        # Home Assistant stores these ids, so the formula must not change.
        slug = re.sub(r"[^a-zA-Z0-9]+", "_", name)
        self._device_id = f"edgeclf_{slug}_{_compute_hash(process_topics.prefix, name)}"
        self._label_prefixes = (
            f"{self._base}/labels/",
            f"{_BINARY_SENSOR_PREFIX}/{self._device_id}_",
        )

    def get_label_topic(self, label: str) -> str:
        return f"{self._base}/labels/{_encode_topic_level(label)}"

    def is_label_topic(self, topic: str) -> bool:
        """Whether `topic` holds the state or the discovery message of any label of this view."""
        return topic.startswith(self._label_prefixes)

    def get_heartbeat_topic(self, state_topic: str) -> str:
        return f"{self._base}/heartbeat{state_topic.removeprefix(self._base)}"

    def build_discovery(self, label: str | None = None) -> dict[str, str]:
        """Return `{topic: payload}` for the view's sensor, or for the binary sensor of `label`."""
        device_id = self._device_id
        unique_id = device_id if label is None else f"{device_id}_{_compute_hash(label)}"
        state_topic = self.state if label is None else self.get_label_topic(label)
        sensor = {
            "name": label,  # If None, the sensor takes the name of its device.
            "unique_id": unique_id,
            # A broker that loses power sends no last will, and restores the retained `online`.
            # Home Assistant would also restart `expire_after` on a retained state.
            "state_topic": self.get_heartbeat_topic(state_topic),
            "expire_after": _EXPIRE_AFTER_SECONDS,
            "availability": [{"topic": self._process_availability}, {"topic": self.availability}],
            "availability_mode": "all",
            "device": {"identifiers": [device_id], "name": self.name, "manufacturer": "edgeclf"},
            "origin": {"name": "edgeclf", "sw_version": _get_version()},
        }
        if label is not None:
            return {f"{_BINARY_SENSOR_PREFIX}/{unique_id}/config": json.dumps(sensor)}
        sensor |= {
            "value_template": _VALUE_TEMPLATE,
            "json_attributes_topic": self.attributes,
            "icon": "mdi:cctv",
        }
        return {f"homeassistant/sensor/{unique_id}/config": json.dumps(sensor)}


@cache
def _get_version() -> str:
    return version("edgeclf")


def _encode_topic_level(name: str) -> str:
    return _RESERVED_CHARACTERS.sub(lambda match: quote(match[0], "", errors="surrogatepass"), name)


def _compute_hash(*values: str) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]
