"""The methods of the protocol, as ``docs/reference/protocol.md`` describes them.

A method checks its parameters, calls the core, and does the waiting that the core never does. It
runs in the thread of its connection. Each group lists the methods that it serves in ``NAMES``.
"""

import threading

from ortcache.compiler.sharing import Sharing
from ortcache.daemon.core import Core, Outside
from ortcache.daemon.methods.control import ControlMethods
from ortcache.daemon.methods.loans import LoanReviews
from ortcache.daemon.methods.lookups import LookupMethods
from ortcache.daemon.methods.notifications import Notifications
from ortcache.daemon.methods.replies import Replies
from ortcache.daemon.methods.storage import StorageMethods
from ortcache.daemon.server import Method
from ortcache.daemon.watch.watcher import Watcher

NAMES = (*LookupMethods.NAMES, *Notifications.NAMES, *StorageMethods.NAMES, *ControlMethods.NAMES)


class Methods:
    """Creates the groups, and gives each the parts that it uses."""

    def __init__(
        self,
        core: Core,
        outside: Outside,
        *,
        sharing: Sharing,
        watcher: Watcher,
        stopping: threading.Event,
    ) -> None:
        state, disk, settings = core.state, outside.disk, outside.settings
        loan_reviews = LoanReviews(core.lending)
        replies = Replies(
            view=state.view,
            tracker=core.tracker,
            lending=core.lending,
            loan_reviews=loan_reviews,
            disk=disk,
            settings=settings,
        )
        lookups = LookupMethods(
            state=state,
            engine=core.engine,
            scheduler=core.scheduler,
            collector=core.collector,
            copies=core.copies,
            crashes=core.crashes,
            records=core.records,
            replies=replies,
            index=outside.index,
            targets=outside.targets,
            sharing=sharing,
            settings=settings,
            pool=outside.runner.pool,
            stopping=stopping,
        )
        notifications = Notifications(
            state=state,
            engine=core.engine,
            lending=core.lending,
            loan_reviews=loan_reviews,
            crashes=core.crashes,
            timers=core.timers,
            targets=outside.targets,
            store=disk.paths,
        )
        storage = StorageMethods(
            view=state.view,
            maintenance=core.maintenance,
            scheduler=core.scheduler,
            collector=core.collector,
            warmer=core.warmer,
            copies=core.copies,
            notifications=notifications,
            loan_reviews=loan_reviews,
            settings=settings,
            store=disk.paths,
        )
        control = ControlMethods(
            state=state,
            scheduler=core.scheduler,
            tracker=core.tracker,
            warmer=core.warmer,
            crashes=core.crashes,
            watcher=watcher,
            notifications=notifications,
            sharing=sharing,
            disk=disk,
            settings=settings,
            stopping=stopping,
        )
        self.replay_journal = notifications.replay_journal
        self.table: dict[str, Method] = {
            name: getattr(group, name)
            for group in (lookups, notifications, storage, control)
            for name in group.NAMES
        }
