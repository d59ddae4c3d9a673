"""The driver's settings for the hub and for object stores, which a worker takes on for one task at a time.

They travel as a task's argument. Ray would log a runtime environment, and keep it in the job's metadata.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from ckptconv.storage.files import HUB_PREFIX, STORE_VARIABLES

_SERVICES = {HUB_PREFIX: "HF_"} | STORE_VARIABLES
# These find credentials on one machine alone, so each node keeps its own.
_MACHINES_OWN = re.compile("AWS_(?:CONTAINER_|ROLE_|WEB_IDENTITY_|(?:DEFAULT_)?PROFILE)|HF_(?:OIDC_|PROFILE)")
_NEVER_UNSET = "AWS_EC2_METADATA_DISABLED"
_PATH = re.compile(r".*_(?:FILE|PATH|DIR|HOME|CACHE|BUNDLE|CREDENTIALS|SERVICE_ACCOUNT)")
_SECRET = re.compile("TOKEN|SECRET|KEY|PASSWORD|CONNECTION_STRING")
_SHORTEST_SECRET = 6  # shorter values are switches, such as HF_HUB_DISABLE_IMPLICIT_TOKEN=1
# huggingface_hub reads these from the environment once, as it is imported.
_HUB_CONSTANTS = (
    *("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_HUB_USER_AGENT_ORIGIN"),
    *("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY"),
)


@dataclass(frozen=True, repr=False)
class DriverSettings:
    variables: dict[str, str] = field(default_factory=dict)
    hub_constants: dict[str, object] = field(default_factory=dict)

    @classmethod
    def for_job(cls, locations: Iterable[str]) -> DriverSettings:
        """Only those of the services that the job reads or writes, so that a local job hands out no credentials."""
        used = {scheme for location in locations for scheme in _SERVICES if location.startswith(scheme)}
        settings = cls(_variables(tuple(_SERVICES[scheme] for scheme in used)))
        if HUB_PREFIX in used:
            from huggingface_hub import constants, get_token

            settings.hub_constants.update({name: getattr(constants, name) for name in _HUB_CONSTANTS})
            if token := get_token():
                settings.variables["HF_TOKEN"] = token
            else:  # a node's own login must not go to the driver's endpoint
                settings.hub_constants["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = True
        if "s3://" in used:
            from ckptconv.storage.buckets import settings_for_workers

            settings.variables.update(settings_for_workers())
        return settings

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A service's variables replace the node's as a whole: one's key with the other's session token is no use."""
        services = tuple(it for it in _SERVICES.values() if any(name.startswith(it) for name in self.variables))
        hidden = {name: None for name in _variables(services) if not _PATH.fullmatch(name) and name != _NEVER_UNSET}
        with ExitStack() as stack:
            if self.hub_constants:
                from huggingface_hub import constants  # before the variables change, or it would keep them

                stack.callback(vars(constants).update, {name: getattr(constants, name) for name in self.hub_constants})
                vars(constants).update(_usable_here(self.hub_constants))
            stack.enter_context(environment(hidden | _usable_here(self.variables)))
            yield

    def without_secrets(self, text: str) -> str:
        for name, value in self.variables.items():
            if _SECRET.search(name) and not _PATH.fullmatch(name) and len(value.strip()) >= _SHORTEST_SECRET:
                text = text.replace(value.strip(), f"<{name}>")
        return text


def _variables(services: tuple[str, ...]) -> dict[str, str]:
    names = [name for name in os.environ if name.startswith(services) and not _MACHINES_OWN.match(name)]
    return {name: os.environ[name] for name in names}


def _usable_here[Value](settings: dict[str, Value]) -> dict[str, Value]:
    return {name: it for name, it in settings.items() if not _PATH.fullmatch(name) or os.path.exists(str(it))}


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set them for a while. None unsets one."""

    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    assign(variables)
    try:
        yield
    finally:
        assign(before)
