package meeting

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

// dial connects one identity to another over loopback, and returns what the dialer is told.
func dial(t *testing.T, host, guest *Identity) error {
	listener, err := net.Listen("tcp", ":0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go Serve(listener, host, time.Minute, func(c *Conn[string]) { c.Send("welcome"); c.Close() })
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	conn, err := Dial[string](t.Context(), "127.0.0.1:"+port, guest, time.Minute)
	if err == nil {
		defer conn.Close()
		if got := <-conn.Messages; got != "welcome" {
			t.Errorf("got %q", got)
		}
	}
	return err
}

func TestWhoMayConnect(t *testing.T) {
	want := func(name string, host, guest *Identity, refusal error) {
		t.Helper()
		if there, back := dial(t, host, guest), dial(t, guest, host); !errors.Is(there, refusal) || !errors.Is(back, refusal) {
			t.Errorf("%s: got %v and %v, want %v", name, there, back, refusal)
		}
	}
	newHome(t)
	own := NewIdentity("job", "train.py")
	want("the same", own, NewIdentity("job", "train.py"), nil)
	want("another id", own, NewIdentity("other", "train.py"), ErrOtherJob)
	want("another program", own, NewIdentity("job", "other.py"), ErrOtherProgram)

	newHome(t)
	stranger := NewIdentity("job", "train.py")
	if runtime.GOOS == "linux" {
		want("another home", own, stranger, nil)
		stranger.uid++ // so this process's sockets are not its own user's, whatever name they give
		want("another user", own, stranger, ErrOtherUser)
	}

	t.Setenv(SecretVariable, "given")
	given := NewIdentity("job", "train.py")
	want("a secret on one side", own, given, ErrOtherSecret)
	stranger = NewIdentity("job", "train.py")
	stranger.uid, stranger.user = stranger.uid+1, "colleague"
	want("another user with the secret", given, stranger, nil)
}

func TestALauncherOnAnotherMachineNeedsTheSecretWhereItIsShared(t *testing.T) {
	newHome(t)
	id := NewIdentity("job", "")
	byName, bySecret := peer{sameName: true, sameProgram: true}, peer{sameSecret: true, sameProgram: true}
	if a, b := id.judge(byName), id.judge(peer{sameProgram: true}); a != accepted || b != ErrOtherUser {
		t.Errorf("without a shared home, got %d and %d", a, b)
	}
	id.RequireSecret()
	if a, b := id.judge(byName), id.judge(bySecret); a != ErrOtherSecret || b != accepted {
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
