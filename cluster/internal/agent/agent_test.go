package agent

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"reflect"
	"sync/atomic"
	"testing"
	"time"
)

func newIdentity(t *testing.T, trusts ...*Identity) *Identity {
	id, err := NewIdentity()
	if err != nil {
		t.Fatal(err)
	}
	for _, peer := range trusts {
		id.Trust(peer.Key)
	}
	return id
}

func TestOnlyTheJobsKeysConnect(t *testing.T) {
	driver, doubter := newIdentity(t), newIdentity(t)
	node := newIdentity(t, driver, doubter)
	driver.Trust(node.Key)

	var calls atomic.Int64
	mux := http.NewServeMux()
	Stop.handle(mux, func(context.Context, Done) (Done, error) { return calls.Add(1) > 0, nil })
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := newServer(node, mux, time.Minute)
	go server.ServeTLS(listener, "", "") //nolint:errcheck // ends when it is closed
	defer server.Close()
	call := func(id *Identity, scheme string) error {
		client := NewClient(id, new(net.Dialer).DialContext, time.Minute)
		_, err := Stop.Do(t.Context(), Endpoint{client, scheme + "://" + listener.Addr().String()}, true)
		return err
	}

	keyless, borrower := newIdentity(t, node), newIdentity(t, node)
	keyless.certificate = tls.Certificate{}
	borrower.certificate.Certificate = driver.certificate.Certificate
	for name, err := range map[string]error{
		"another key":                        call(newIdentity(t, node), "https"),
		"no key":                             call(keyless, "https"),
		"only the public half of a good key": call(borrower, "https"),
		"no encryption":                      call(nil, "http"),
	} {
		if err == nil || calls.Load() > 0 {
			t.Errorf("a peer with %s got through", name)
		}
	}
	if err := call(doubter, "https"); !errors.Is(err, errStranger) || calls.Load() > 0 {
		t.Errorf("a call to an unknown agent gave %v", err)
	}
	if err := call(driver, "https"); err != nil || calls.Load() != 1 {
		t.Errorf("the driver was refused: %v", err)
	}
}

func FuzzParseGreeting(f *testing.F) {
	f.Add(encodeWord(Greeting{protocol, PublicKey("key"), 4000, "node", "0,1"}))
	f.Add(encodeWord(Greeting{Protocol: protocol + 1}))
	f.Add("Welcome to the cluster")
	f.Fuzz(func(t *testing.T, line string) {
		g, err := ParseGreeting(line)
		if err != nil {
			return
		}
		if again, err := ParseGreeting(encodeWord(g)); err != nil || g.Protocol != protocol || !reflect.DeepEqual(again, g) {
			t.Errorf("%+v became %+v, %v", g, again, err)
		}
	})
}
