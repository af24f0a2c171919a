package rendezvous

import (
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/lockstep/lockstep/internal/hint"
)

var exampleFailure = Failure{Code: 7, Rank: 3, Where: "train.py:9", Message: Text{"failed", hint.Break, "badly"}, Fix: Text{"raise ", hint.Option("Grace")}}

const exampleFailureJSON = `{"Code":7,"Rank":3,"Where":"train.py:9","Message":[{"Text":"failed"},{"Break":true},{"Text":"badly"}],"Fix":[{"Text":"raise "},{"Option":"Grace"}]}`

// examples has one message of each kind, with the body that it has in this version of the protocol.
var examples = []struct {
	message message
	body    string
}{
	{
		hello{LauncherID: "x", NodeName: "a", NodeRank: -1, Roles: []string{"trainer"}, MinNodes: 1, MaxNodes: 2},
		`{"LauncherID":"x","NodeName":"a","NodeRank":-1,"Roles":["trainer"],"MinNodes":1,"MaxNodes":2}`,
	},
	{welcome{IsHost: true}, `{"IsHost":true}`},
	{rejected{Reason: exampleFailure}, `{"Reason":` + exampleFailureJSON + `}`},
	{reservePort{Wanted: 29500}, `{"Wanted":29500}`},
	{portReserved{Port: 29501}, `{"Port":29501}`},
	{
		startRank{World: World{Attempt: 2, MasterPort: 29501, Roles: [][]string{{"a"}, {"b"}}}, Node: 1, Rank: 1},
		`{"World":{"Attempt":2,"MasterPort":29501,"Roles":[["a"],["b"]]},"Node":1,"Rank":1}`,
	},
	{rankPipeData{Rank: 1, Pipe: "reports", Data: []byte("\n\xff")}, `{"Rank":1,"Pipe":"reports","Data":"Cv8="}`},
	{rankPrinted{Rank: 1, LastLine: "step 4"}, `{"Rank":1,"LastLine":"step 4"}`},
	{signalRank{Rank: 1, Signal: syscall.SIGTERM}, `{"Rank":1,"Signal":15}`},
	{killRank{Rank: 1}, `{"Rank":1}`},
	{
		rankExited{Rank: 1, Exit: Exit{Code: 7, Reason: "exited", Stderr: []string{"oops"}}},
		`{"Rank":1,"Exit":{"Code":7,"Reason":"exited","Stdout":null,"Stderr":["oops"]}}`,
	},
	{clearNode{}, `{}`},
	{nodeCleared{}, `{}`},
	{launcherSignalled{Signal: syscall.SIGINT}, `{"Signal":2}`},
	{printText{Text: "two\nlines"}, `{"Text":"two\nlines"}`},
	{
		jobEnded{Outcome: Outcome{Failure: &exampleFailure, Summary: json.RawMessage(`{"a":1}`)}},
		`{"Outcome":{"Failure":` + exampleFailureJSON + `,"Summary":{"a":1}}}`,
	},
}

var allMessages = slices.Concat(sentByMember, sentByHost)

func TestEachMessageHasTheFormOfThisProtocolVersion(t *testing.T) {
	kinds := map[string]bool{}
	for _, example := range examples {
		kinds[example.message.kind()] = true
		line := encode(example.message)
		if want := `{"Kind":"` + example.message.kind() + `","Body":` + example.body + `}`; string(line) != want {
			t.Errorf("got %s, want %s; if that is intended, raise protocolVersion", line, want)
		}
		if got, err := decode(line, allMessages); err != nil || !reflect.DeepEqual(got, example.message) {
			t.Errorf("%s was decoded as %+v, %v", line, got, err)
		}
	}
	if len(kinds) != len(allMessages) {
		t.Errorf("there are examples of %d different kinds, but %d messages", len(kinds), len(allMessages))
	}
}

func TestAMessageThatCannotBeUsedIsAnError(t *testing.T) {
	for line, want := range map[string]string{
		`hello`:                    "a message that cannot be read",
		`{"Kind":"dance"}`:         `unexpected kind "dance"`,
		string(encode(killRank{})): `unexpected kind "killRank"`, // Only the host may send it.
		`{"Kind":"portReserved"}`:  "a portReserved message that cannot be read",
		`{"Kind":"portReserved","Body":{"Port":"80"}}`: "a portReserved message that cannot be read",
	} {
		if got, err := decode([]byte(line), sentByMember); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %+v and %v, want %q", line, got, err, want)
		}
	}
}

// Whatever a peer sends, the decoder returns either an error or a message that can be sent on as one line.
func FuzzDecode(f *testing.F) {
	for _, example := range examples {
		f.Add(encode(example.message))
	}
	f.Fuzz(func(t *testing.T, line []byte) {
		decoded, err := decode(line, allMessages)
		if (decoded == nil) == (err == nil) {
			t.Fatalf("got %+v and %v", decoded, err)
		} else if err != nil {
			return
		}
		encoded := encode(decoded)
		again, err := decode(encoded, allMessages)
		if err != nil || string(encode(again)) != string(encoded) || slices.Contains(encoded, '\n') {
			t.Fatalf("%s came back as %+v, %v", encoded, again, err)
		}
	})
}
