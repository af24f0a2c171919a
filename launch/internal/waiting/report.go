package waiting

// A report is one line of JSON from a rank's observer. Its times are in microseconds, by the clock of the
// rank's node.
type report struct {
	Sent      int64
	Final     bool   // whether Python is exiting
	Joined    bool   // whether the rank has initialized torch.distributed
	Directory string // the working directory
	// Stack is the stack of the thread that may be stuck. In a final report, it is the traceback of the
	// exception that ended the program.
	Stack stack
	// Pending lists the calls that the rank may be waiting in, oldest first.
	Pending []call
	// Handling is the exception for which the rank is in a finally or except block, if there is one.
	Handling *exception
	Loader   *loaderTotals
	// Suspensions are the times since the last report in which the rank was suspended.
	Suspensions spans

	// These fields give the reasons why some process groups cannot be watched.
	Renumbered   bool     // the script's world has other rank numbers than the launcher's
	Unrecorded   []string // the backends that have no flight recorder
	MissingNames []string `json:"missing_names"` // the errors for private names that PyTorch no longer has

	// These fields hold only what is new since the last report, by the group's name.
	Groups  map[string][]int // the group's members; an empty list stands for all ranks
	Arrived map[string]int64 // the sequence number of the last collective that the rank has called
	// Done lists the collectives that have finished. Each has a sequence number, followed by the called,
	// duration and untilNextCall of an [arrival].
	Done map[string][][4]int64
}

// A call is an operation that has not finished. If its Group is empty, no flight recorder has seen the
// call, and it is known only from the rank's stack.
type call struct {
	Group string
	Name  string // such as "all_reduce"
	// Arguments describes those arguments that all members must agree on.
	Arguments string
	// Seq is the sequence number within the group. For new_group, it is the number of groups that the
	// rank has made before.
	Seq int64
	// P2P is true for a send or a receive. Peer is then the other end's rank within the group, or -1 for any.
	P2P  bool
	Peer int
	// Members is set for a call without a Group, if the call cannot finish without all of these ranks.
	Members []int
	// Seconds is how long the rank has been waiting in the call.
	Seconds int
}

const newGroupCall = "new_group"

type exception struct {
	Text  string
	Stack stack
}

// loaderTotals are the sums that a PackedLoader keeps over all steps but its first.
type loaderTotals struct {
	// LoadingSeconds is how long the training loop has waited for batches.
	LoadingSeconds float64 `json:"seconds"`
	// StepSeconds is the whole time of the steps, with loading, training and waiting.
	StepSeconds float64 `json:"elapsed"`
	// These are the modelled costs of this rank's batches, of the average rank's batches, and of the
	// costliest batch of each step.
	OwnCost  float64 `json:"own"`
	MeanCost float64 `json:"mean"`
	MaxCost  float64 `json:"most"`
}
