package serve

import (
	"fmt"
	"strings"
	"testing"
)

func ask(call, options, input string) string {
	return fmt.Sprintf(`{"protocol":2,"call":%q,"options":%s,"size":%d}`+"\n%s", call, options, len(input), input)
}

func TestEachRequestGetsItsAnswer(t *testing.T) {
	const next = `{"protocol":2,"size":4}` + "\n2048"
	const twoRows = "\x05\x00\x00\x00\x06\x00\x00\x00" + "\x07\x00\x00\x00\x07\x00\x00\x00" + "\x00\x00\x00\x00\x03\x00\x00\x00"
	for _, c := range []struct{ request, want string }{
		{ask("size", "{}", "2G"), `"error":["say 2GiB for`},
		{ask("dance", "{}", "unread"), `there is no call`},
		{ask("epoch", `{"Colour":1}`, "unread"), `unknown field`},
		{ask("epoch", `{"Ranks":1,"MaxTokens":8}`, "\x09\x00\x00\x00"), `{"row":0}`},
		{ask("epoch", `{"Ranks":1,"MaxTokens":8}`, "\x09\x00\x00\x00"), `{"option":"TooLong","values":["truncate","drop","split"]}`},
		{ask("epoch", `{"Ranks":2,"MaxTokens":8}`, "\x03\x00\x00\x00"), `"about":"filler"`},
		{ask("epoch", `{"Ranks":1,"MaxTokens":8,"HasGroups":true,"HasShared":true}`, twoRows), `"shared_tokens":3`},
		{ask("epoch", `{"Ranks":1,"MaxTokens":8,"HasGroups":true,"HasShared":true}`, twoRows), `"starts"`},
		{ask("epoch", `{"Ranks":1,"MaxTokens":7,"HasGroups":true,"HasShared":true}`, twoRows), `{"option":"DivideGroups"}`},
		{ask("step", `{"Ranks":1,"MaxTokens":7,"HasGroups":true,"HasShared":true}`, twoRows), `"is_group":true`},
		{ask("step", `{"Ranks":1,"MaxTokens":8}`, "\x09\x00\x00\x00"), `"too_long":{"tokens":9,"limit":8,"option":"MaxTokens","is_group":false`},
		{ask("limits", `{"Ranks":1,"MaxTokens":10,"Align":4,"HiddenSize":2}`, ""), `"Token":12,"Square":1,"Windowed":0,"Window":0,"Fetch":0},"limit":8`},
		{ask("kept", `{"Ranks":1,"MaxTokens":8,"TooLong":"truncate"}`, "\x09\x00\x00\x00"), "}\n\x08\x00\x00\x00{"},
		{ask("costs", `{"Cost":{"Token":2,"Square":1}}`, "\x03\x00\x00\x00"), "}\n\x0f\x00\x00\x00\x00\x00\x00\x00{"},
		{ask("window", `{"Ranks":1,"MaxTokens":8,"Stream":{"Steps":1}}`, "\x03\x00\x00\x00"), `"lacking":21,"load":3,"rows":0`},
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
	if err != nil || line != fmt.Sprintf(`{"protocol":2,"size":%d}`, len(plan)) || !strings.HasPrefix(plan, `{"format":"lockstep.reshard"`) {
		t.Errorf("got %q, %v", out.String(), err)
	}
}

func TestAnotherProtocolLearnsOnlyOfThisOne(t *testing.T) {
	var out strings.Builder
	if err := Serve(strings.NewReader(`{"protocol":3,"size":9}`+"\n"), &out); err != nil || out.String() != `{"protocol":2,"size":0}`+"\n" {
		t.Errorf("got %q, %v", out.String(), err)
	}
}

func FuzzServe(f *testing.F) {
	f.Add(ask("size", "{}", "2GiB"))
	f.Add(ask("step", `{"Ranks":2,"MaxTokens":8,"HasGroups":true}`, "\x03\x00\x00\x00\x01\x00\x00\x00"))
	f.Add(ask("window", `{"Ranks":1,"MaxTokens":8,"HasBytes":true,"Stream":{"Ended":true}}`, "\x03\x00\x00\x00\x01\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, requests string) {
		var out strings.Builder
		err := Serve(strings.NewReader(requests), &out)
		if answered := strings.HasPrefix(out.String(), `{"protocol":2`); err == nil && requests != "" && !answered {
			t.Errorf("%q got neither an answer nor an error", requests)
		}
	})
}
