package serve

import (
	"fmt"
	"strings"
	"testing"
)

func ask(call, options, input string) string {
	return fmt.Sprintf(`{"protocol":1,"call":%q,"options":%s,"size":%d}`+"\n%s", call, options, len(input), input)
}

func TestEachRequestGetsItsAnswer(t *testing.T) {
	const next = `{"protocol":1,"size":4}` + "\n2048"
	const twoRows = "\x05\x00\x00\x00\x06\x00\x00\x00" + "\x07\x00\x00\x00\x07\x00\x00\x00" + "\x00\x00\x00\x00\x03\x00\x00\x00"
	for _, c := range []struct{ request, want string }{
		{ask("size", "{}", "2G"), `"error":["say 2GiB for`},
		{ask("dance", "{}", "unread"), `there is no call`},
		{ask("pack", `{"Colour":1}`, "unread"), `unknown field`},
		{ask("pack", `{"Ranks":1,"MaxTokens":8}`, "\x09\x00\x00\x00"), `{"row":0}`},
		{ask("pack", `{"Ranks":1,"MaxTokens":8}`, "\x09\x00\x00\x00"), `{"option":"TooLong","values":["truncate","drop","split"]}`},
		{ask("pack", `{"Ranks":2,"MaxTokens":8}`, "\x03\x00\x00\x00"), `"about":"filler"`},
		{ask("pack", `{"Ranks":1,"MaxTokens":8,"Grouped":true,"Sharing":true}`, twoRows), `"shared_tokens":3`},
		{ask("pack", `{"Ranks":1,"MaxTokens":8,"Grouped":true,"Sharing":true}`, twoRows), `"stops"`},
		{ask("pack", `{"Ranks":1,"MaxTokens":7,"Grouped":true,"Sharing":true}`, twoRows), `{"option":"DivideGroups"}`},
		{ask("balance", `{"Ranks":1,"MaxTokens":7,"Grouped":true,"Sharing":true}`, twoRows), `{"option":"DivideGroups"},", or shorten`},
		{ask("schedule", "{}", `{"tasks":[{"id":"a","actors":[1],"cost":-1}]}`), `"error":["","","task \"a\": `},
	} {
		var out strings.Builder
		err := Serve(strings.NewReader(c.request+ask("size", "{}", "2KiB")), &out)
		if err != nil || !strings.Contains(out.String(), c.want) || !strings.HasSuffix(out.String(), next) {
			t.Errorf("%q: got %q, %v; want %s", c.request, out.String(), err, c.want)
		}
	}
}

func TestAStreamedAnswerGivesItsSize(t *testing.T) {
	layouts := `{"tensors": [{"name": "w", "dtype": "bf16", "shape": [8], "from": [{"ranks": [0]}], "to": [{"ranks": [1]}]}]}`
	var out strings.Builder
	err := Serve(strings.NewReader(ask("reshard", "{}", layouts)), &out)
	line, plan, _ := strings.Cut(out.String(), "\n")
	if err != nil || line != fmt.Sprintf(`{"protocol":1,"size":%d}`, len(plan)) || !strings.HasPrefix(plan, `{"format":"lockstep.reshard"`) {
		t.Errorf("got %q, %v", out.String(), err)
	}
}

func TestAnotherProtocolLearnsOnlyOfThisOne(t *testing.T) {
	var out strings.Builder
	if err := Serve(strings.NewReader(`{"protocol":2,"size":9}`+"\n"), &out); err != nil || out.String() != `{"protocol":1,"size":0}`+"\n" {
		t.Errorf("got %q, %v", out.String(), err)
	}
}

func FuzzServe(f *testing.F) {
	f.Add(ask("size", "{}", "2GiB"))
	f.Add(ask("balance", `{"Ranks":2,"MaxTokens":8,"Grouped":true}`, "\x03\x00\x00\x00\x01\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, requests string) {
		var out strings.Builder
		err := Serve(strings.NewReader(requests), &out)
		if answered := strings.HasPrefix(out.String(), `{"protocol":1`); err == nil && requests != "" && !answered {
			t.Errorf("%q got neither an answer nor an error", requests)
		}
	})
}
