"""Who may log in. One file each, so that adding one user cannot lose another."""

import hashlib
import hmac
import re
import secrets
import unicodedata
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from inference.durable import write_durably
from inference.errors import Code, Refusal

MIN_PASSWORD_LENGTH, MAX_PASSWORD_LENGTH = 12, 256
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,31}")
# scrypt's N, r and p: one of the settings that OWASP lists, in 32 MB.
_COST = (2**15, 8, 3)


class User(BaseModel):
    """A user's file.

    An observer has a role, such as "oncologist", and can only take studies. One who is `read_only`
    sees all that an operator does, and can change nothing.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    observer_role: str | None
    read_only: bool = False
    cost: tuple[int, int, int] = _COST
    salt: str
    hash: str

    @property
    def sees_patients(self) -> bool:
        """Whether the user sees every patient."""
        return self.observer_role is None

    @property
    def is_operator(self) -> bool:
        """Whether the user may act on series and sign-offs."""
        return self.sees_patients and not self.read_only

    @property
    def kind(self) -> str:
        """What `users list` calls the user."""
        if not self.sees_patients:
            return "observer"
        return "read-only" if self.read_only else "operator"


class Users:
    """The users of one data folder."""

    def __init__(self, data_dir: Path) -> None:
        self.data_dir = data_dir
        self._folder = data_dir / "web" / "users"

    def all(self) -> list[User]:
        """Return every user, by name."""
        users = [self.get(path.stem) for path in sorted(self._folder.glob("*.json"))]
        return list(filter(None, users))

    def get(self, name: str) -> User | None:
        """Return a user, or None: also for a name that none could have, and for a damaged file."""
        try:
            return User.model_validate_json(self._path(name).read_bytes())
        except (Refusal, FileNotFoundError, ValidationError):
            return None

    def named(self, name: str) -> User:
        """Return a user, or refuse."""
        if (user := self.get(name)) is None:
            raise Refusal(Code.INVALID_INPUT, f"There is no user {name!r}.")
        return user

    def check_free(self, name: str) -> None:
        """Refuse a name that is taken."""
        if self._path(name).exists():
            raise Refusal(Code.INVALID_INPUT, f"There is a user {name}. Choose another name.")

    def save(
        self, name: str, password: str, observer_role: str | None, *, read_only: bool = False
    ) -> None:
        """Add a user, or set one's password."""
        check_password(password)
        salt = secrets.token_hex(16)
        hashed = _hash(password, salt, _COST)
        user = User(
            name=name, observer_role=observer_role, read_only=read_only, salt=salt, hash=hashed
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        write_durably(self._path(name), user.model_dump_json().encode())

    def remove(self, name: str) -> None:
        """Delete a user, or refuse if there is none of that name."""
        try:
            self._path(name).unlink()
        except FileNotFoundError as error:
            raise Refusal(Code.INVALID_INPUT, f"There is no user {name!r}.") from error

    def authenticate(self, name: str, password: str) -> User | None:
        """Return the user if the password is right. An unknown name takes just as long."""
        user = self.get(name)
        if user is None:
            _hash(password, "", _COST)
            return None
        if not hmac.compare_digest(_hash(password, user.salt, user.cost), user.hash):
            return None
        return user

    def _path(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            reason = f"{name!r}: a user's name has up to 32 lower-case letters, digits and . - _"
            raise Refusal(Code.INVALID_INPUT, reason)
        return self._folder / f"{name}.json"


def check_password(password: str) -> None:
    """Refuse a password that is too short or too long."""
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        reason = f"A password has {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters."
        raise Refusal(Code.INVALID_INPUT, reason)


def _hash(password: str, salt: str, cost: tuple[int, int, int]) -> str:
    # Keyboards differ in how they compose accents.
    typed, (n, r, p) = unicodedata.normalize("NFKC", password).encode(errors="replace"), cost
    return hashlib.scrypt(typed, salt=salt.encode(), n=n, r=r, p=p, maxmem=256 * n * r).hex()
