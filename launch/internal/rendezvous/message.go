package rendezvous

import "syscall"

// protocolVersion must be raised with every change to the messages, or to the data that the caller
// puts into them. Launchers with different versions refuse each other, and say why.
const protocolVersion = 3

// A message is one of the structs in this file. A field named Rank is a rank's number in the world.
type message interface {
	// kind returns the name by which the receiver knows the message's type.
	kind() string
}

// The messages that each end may send.
var (
	sentByMember = []message{hello{}, portReserved{}, rankPipeData{}, rankPrinted{}, rankExited{}, nodeCleared{}, launcherSignalled{}}
	sentByHost   = []message{welcome{}, rejected{}, reservePort{}, startRank{}, signalRank{}, killRank{}, clearNode{}, printText{}, jobEnded{}}
)

// hello asks to join the job. Its fields are those of the member's [Config].
type hello struct {
	// LauncherID is a random text, by which the host recognises its own connection to itself.
	LauncherID         string
	NodeName           string
	NodeRank           int
	Roles              []string
	MinNodes, MaxNodes int
}

// welcome accepts a hello.
type welcome struct {
	// IsHost is true if the member is the host's own launcher.
	IsHost bool
}

// rejected refuses a hello. The host then closes the connection.
type rejected struct{ Reason Failure }

// reservePort asks for a port at which the ranks can meet.
type reservePort struct {
	// Wanted is the port to reserve, or 0 for any free port.
	Wanted int
}

// portReserved answers reservePort.
type portReserved struct{ Port int }

// startRank tells a member to start one of its ranks.
type startRank struct {
	World World
	// Node is the member's index in World.Roles.
	Node int
	Rank int
}

// rankPipeData carries what a rank has written to one of its named pipes.
type rankPipeData struct {
	Rank int
	Pipe string
	Data []byte
}

// rankPrinted says that a rank has printed something, and so has not stalled.
type rankPrinted struct {
	Rank     int
	LastLine string
}

// signalRank tells a member to send a signal to a rank.
type signalRank struct {
	Rank   int
	Signal syscall.Signal
}

// killRank tells a member to kill a rank at once.
type killRank struct{ Rank int }

// rankExited says how a rank has ended.
type rankExited struct {
	Rank int
	Exit Exit
}

// clearNode tells a member to kill the processes that its ranks have left behind.
type clearNode struct{}

// nodeCleared answers clearNode.
type nodeCleared struct{}

// launcherSignalled says that the member's own process has received a signal.
type launcherSignalled struct{ Signal syscall.Signal }

// printText tells a member to show its user some lines.
type printText struct{ Text string }

// jobEnded is the host's last message.
type jobEnded struct{ Outcome Outcome }

func (hello) kind() string             { return "hello" }
func (welcome) kind() string           { return "welcome" }
func (rejected) kind() string          { return "rejected" }
func (reservePort) kind() string       { return "reservePort" }
func (portReserved) kind() string      { return "portReserved" }
func (startRank) kind() string         { return "startRank" }
func (rankPipeData) kind() string      { return "rankPipeData" }
func (rankPrinted) kind() string       { return "rankPrinted" }
func (signalRank) kind() string        { return "signalRank" }
func (killRank) kind() string          { return "killRank" }
func (rankExited) kind() string        { return "rankExited" }
func (clearNode) kind() string         { return "clearNode" }
func (nodeCleared) kind() string       { return "nodeCleared" }
func (launcherSignalled) kind() string { return "launcherSignalled" }
func (printText) kind() string         { return "printText" }
func (jobEnded) kind() string          { return "jobEnded" }

// A World describes all ranks of one attempt. They are numbered from 0, node by node.
type World struct {
	// Attempt counts the job's attempts from 0.
	Attempt int
	// MasterPort is the port on the first node at which the ranks meet.
	MasterPort int
	// Roles has, for each node, the name of the role of each rank.
	Roles [][]string
}

// An Exit says how a rank has ended.
type Exit struct {
	// Code is the exit code, which is 0 for success. Reason describes any other code in words.
	Code   int
	Reason string
	// NotStarted reports that the rank's program never ran.
	NotStarted bool `json:",omitempty"`
	// Stdout and Stderr are the last lines that the rank printed.
	Stdout, Stderr []string
}
