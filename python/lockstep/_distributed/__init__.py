"""Finds the ranks of a job, makes side groups, and lets all ranks fail together.

``ranks`` finds the data-parallel ranks, and ``roles`` finds the ranks of one role in a job.
``groups`` makes process groups beside the user's own. ``communicator`` holds the one way to run a
function on every rank so that an error on any rank is raised on all. Its messages travel by the
collectives of a process group (``collectives``), by a gloo connection that a background thread can
use (``channel``), or by a transport of weight sync.
"""

from lockstep._distributed.channel import Channel as Channel
from lockstep._distributed.collectives import GroupCommunicator as GroupCommunicator
from lockstep._distributed.collectives import agreement as agreement
from lockstep._distributed.collectives import gather as gather
from lockstep._distributed.collectives import total as total
from lockstep._distributed.communicator import Communicator as Communicator
from lockstep._distributed.groups import exchange_group as exchange_group
from lockstep._distributed.ranks import find_ranks as find_ranks
from lockstep._distributed.ranks import is_first as is_first
from lockstep._distributed.ranks import reachable as reachable
from lockstep._distributed.ranks import world as world
