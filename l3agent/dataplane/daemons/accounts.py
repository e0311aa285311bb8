"""The users and groups that daemons run as, by name or number."""

import grp
import pwd

from l3agent.errors import DataplaneError


def account(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(user)) if user.isdigit() else pwd.getpwnam(user)
    except KeyError:
        raise DataplaneError(f"there is no user {user!r} on this host") from None


def user_id(user: str) -> int:
    return int(user) if user.isdigit() else account(user).pw_uid


def group_id(group: str) -> int:
    try:
        return int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise DataplaneError(f"there is no group {group!r} on this host") from None
