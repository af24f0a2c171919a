package transport

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"
)

func newHome(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	t.Setenv("XDG_CONFIG_HOME", "")
	t.Setenv(SecretVariable, "")
}

// dial connects one identity to another over loopback, and returns the error that the client gets.
func dial(t *testing.T, server, client *Identity) error {
	listener, err := net.Listen("tcp", ":0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go Serve(listener, server, time.Minute, func(c *Conn) { c.Send([]byte("welcome")); c.Close() })
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	conn, err := Dial(t.Context(), "127.0.0.1:"+port, client, time.Minute)
	if err == nil {
		defer conn.Close()
		if got, err := conn.Receive(); string(got) != "welcome" {
			t.Errorf("got %q, %v", got, err)
		}
	}
	return err
}

func TestWhoMayConnect(t *testing.T) {
	want := func(name string, server, client *Identity, refusal error) {
		t.Helper()
		if there, back := dial(t, server, client), dial(t, client, server); !errors.Is(there, refusal) || !errors.Is(back, refusal) {
			t.Errorf("%s: got %v and %v, want %v", name, there, back, refusal)
		}
	}
	newHome(t)
	own := NewIdentity(1, "job", "train.py")
	want("the same", own, NewIdentity(1, "job", "train.py"), nil)
	want("another id", own, NewIdentity(1, "other", "train.py"), ErrOtherJob)
	want("another release", own, NewIdentity(2, "job", "train.py"), ErrOtherRelease)
	want("another program", own, NewIdentity(1, "job", "other.py"), ErrOtherProgram)

	newHome(t)
	stranger := NewIdentity(1, "job", "train.py")
	if runtime.GOOS == "linux" {
		want("another home", own, stranger, nil)
		stranger.uid++ // The kernel now says that this process's sockets belong to another user.
		want("another user", own, stranger, ErrOtherUser)
	}

	t.Setenv(SecretVariable, "given")
	given := NewIdentity(1, "job", "train.py")
	want("a secret on one side", own, given, ErrOtherSecret)
	stranger = NewIdentity(1, "job", "train.py")
	stranger.uid, stranger.userName = stranger.uid+1, "colleague"
	want("another user with the secret", given, stranger, nil)
}

func TestALauncherOnAnotherMachineNeedsTheSecretWhereItIsShared(t *testing.T) {
	newHome(t)
	id := NewIdentity(1, "job", "")
	byName, bySecret := peer{sameUserName: true, sameProgram: true}, peer{sameSecret: true, sameProgram: true}
	if a, b := id.decide(byName), id.decide(peer{sameProgram: true}); a != accepted || b != ErrOtherUser {
		t.Errorf("without a shared home, got %d and %d", a, b)
	}
	id.RequireSecret()
	if a, b := id.decide(byName), id.decide(bySecret); a != ErrOtherSecret || b != accepted {
		t.Errorf("with a shared home, got %d and %d", a, b)
	}
}

func TestLaunchersThatStartAtOnceGetOnePrivateSecret(t *testing.T) {
	newHome(t)
	secrets := make([]secret, 8)
	var loading sync.WaitGroup
	for i := range secrets {
		loading.Go(func() { secrets[i] = loadSecret() })
	}
	loading.Wait()
	for _, s := range secrets {
		if s != secrets[0] || len(s.value) < 26 {
			t.Fatalf("got %v", secrets)
		}
	}

	directory, _ := os.UserConfigDir()
	if err := os.Chmod(filepath.Join(directory, "lockstep", "secret"), 0o644); err != nil {
		t.Fatal(err)
	}
	if loadSecret() == secrets[0] {
		t.Error("a file that others can read was taken for a secret")
	}
}
