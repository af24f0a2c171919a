package launch

import (
	"errors"
	"net"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/internal/hint"
)

// A Rendezvous makes a launcher one of several, each of which runs the job's roles on its own node.
// They must have the same user, [Job.ID] and Program. The one at the endpoint hosts: it supervises all
// ranks, under its own settings, and the job ends with it.
type Rendezvous struct {
	// Host and Port are the endpoint. The host holds the port until the job ends, so that no other
	// job can have it, and the ranks meet at another.
	Host string
	Port int
	// NodeRank is this node's place, or -1 for any.
	NodeRank int
	// Program tells jobs apart whose ID nobody has chosen. It can be any text.
	Program string
	// LastCall is how long MinNodes wait for more at the start. The default is 30 seconds.
	LastCall time.Duration
}

func (r *Rendezvous) endpoint() string { return net.JoinHostPort(r.Host, strconv.Itoa(r.Port)) }

// listenAddress is on all interfaces unless the endpoint is loopback by its spelling. A node's own name
// often resolves to loopback on that node alone, so what a name resolves to says nothing.
func (r *Rendezvous) listenAddress() string {
	if strings.EqualFold(r.Host, "localhost") || net.ParseIP(r.Host).IsLoopback() {
		return r.endpoint()
	}
	return ":" + strconv.Itoa(r.Port)
}

// A message passes between the host and a member, which is any launcher, the host's own included.
// It holds numbers and text to print. A member takes no command, variable or path from it.
type message struct {
	Kind kind
	Rank int `json:",omitempty"` // in the world

	Hello   *hello         `json:",omitempty"`
	Round   *round         `json:",omitempty"`
	Signal  syscall.Signal `json:",omitempty"`
	Number  int            `json:",omitempty"`
	Text    string         `json:",omitempty"`
	Data    []byte         `json:",omitempty"`
	Tails   [2][]string    `json:",omitzero"`
	Verdict *verdict       `json:",omitempty"`
}

type kind string

// From a member.
const (
	kindHello     kind = "hello"     // Hello
	kindPipe      kind = "pipe"      // a rank wrote Data to the pipe named Text
	kindOutput    kind = "output"    // a rank's last lines are Tails
	kindExit      kind = "exit"      // a rank ended with the code Number, for the reason Text
	kindSignalled kind = "signalled" // the launcher got a Signal
	kindReply     kind = "reply"     // to kindPort with a Number, or to kindClear
)

// From the host.
const (
	kindWelcome kind = "welcome" // Number is 1 for the host's own member
	kindStart   kind = "start"   // a rank of a Round
	kindSignal  kind = "signal"  // a rank
	kindKill    kind = "kill"    // a rank
	kindPort    kind = "port"    // reserve the port Number, or a free one for 0
	kindClear   kind = "clear"   // kill what the ranks left
	kindPrint   kind = "print"   // Text
	kindEnd     kind = "end"     // Verdict
)

type hello struct {
	Nonce           string // by which the host knows its own member
	Node            string
	Roles           []string // of its ranks
	NodeRank        int
	MinNodes, Nodes int
}

// A round is the numbering of an attempt.
type round struct {
	Attempt, Node, MasterPort int
	Roles                     [][]string // of each node's ranks
}

// A verdict is how a job ended, or why a launcher is refused.
type verdict struct {
	Rank, Code int // as in a Failure; Code is 0 for success
	Where      string
	Text, Fix  []word
	Summary    *Summary
	Timelines  [][]uint8
}

// A word is a part of a [hint.Text].
type word struct {
	Text, Option string `json:",omitempty"`
	Break        bool   `json:",omitempty"`
}

func newVerdict(err error, summary *Summary) *verdict {
	v := &verdict{Rank: -1, Summary: summary}
	if err != nil {
		v.Code, v.Text, v.Fix = 1, toWords(hint.Message(err)), toWords(hint.Fix(err))
	}
	if f, ok := errors.AsType[*Failure](err); ok {
		v.Rank, v.Code, v.Where = f.Rank, f.Code, f.Where
	}
	if summary != nil {
		for _, r := range summary.Ranks {
			v.Timelines = append(v.Timelines, r.Timeline)
		}
	}
	return v
}

func (v *verdict) outcome() (*Summary, error) {
	for i := 0; v.Summary != nil && i < min(len(v.Timelines), len(v.Summary.Ranks)); i++ {
		v.Summary.Ranks[i].Timeline = v.Timelines[i]
	}
	if v.Code == 0 {
		return v.Summary, nil
	}
	var err error = &Failure{Rank: v.Rank, Code: v.Code, Where: v.Where, text: toText(v.Text)}
	if v.Fix != nil {
		err = hint.With(err, "%s", toText(v.Fix))
	}
	return v.Summary, err
}

func toWords(text hint.Text) (words []word) {
	for _, part := range text {
		if option, ok := part.(hint.Option); ok {
			words = append(words, word{Option: string(option)})
		} else if part == hint.Break {
			words = append(words, word{Break: true})
		} else {
			words = append(words, word{Text: hint.Text{part}.String()})
		}
	}
	return words
}

func toText(words []word) (text hint.Text) {
	for _, w := range words {
		switch {
		case w.Break:
			text = append(text, hint.Break)
		case w.Option != "":
			text = append(text, hint.Option(w.Option))
		default:
			text = append(text, w.Text)
		}
	}
	return text
}
