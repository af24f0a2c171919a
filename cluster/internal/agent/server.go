package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/signal"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/cluster/internal/mirror"
)

// attachTimeout is how long an agent waits for a driver that may have died meanwhile.
const attachTimeout = time.Minute

type server struct {
	id     *Identity
	family *family
	ports  ports
	exit   context.CancelCauseFunc

	unattached *time.Timer
	privates   atomic.Int64 // directories that are not yet removed

	mu    sync.Mutex
	hosts map[int]*functionHost // by worker
}

var errDetached = errors.New("the driver detached")

// serve is the agent's main function.
func serve(args []string) error {
	var c config
	if len(args) == 0 || decodeWord(args[0], &c) != nil {
		return fmt.Errorf("%q are not an agent's arguments", args)
	}
	syscall.CloseOnExec(lifeline)
	outliveSIGTERM()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGHUP)
	defer stop()
	ctx, exit := context.WithCancelCause(ctx)
	defer exit(nil)

	s := &server{exit: exit, hosts: map[int]*functionHost{}, ports: ports{locks: map[int]io.Closer{}}}
	listener, err := listen(slices.Contains(args, Inherited))
	if err != nil {
		return err
	}
	if s.id, err = NewIdentity(); err != nil {
		return err
	}
	s.id.Trust(c.Driver)
	if s.family, err = newFamily(); err != nil {
		return err
	}
	defer func() {
		s.family.end(os.Getpid())
		for deadline := time.Now().Add(time.Second); s.privates.Load() > 0 && time.Now().Before(deadline); {
			time.Sleep(time.Millisecond)
		}
	}()

	s.unattached = time.AfterFunc(attachTimeout, func() { exit(errors.New("no driver connected")) })
	go func() {
		_, _ = io.Copy(io.Discard, os.NewFile(lifeline, "lifeline"))
		exit(errors.New("the keeper died"))
	}()
	go func() {
		err := newServer(s.id, s.handler(c), c.LostAfter).ServeTLS(watchedListener{listener, c.LostAfter}, "", "")
		if errors.Is(err, net.ErrClosed) {
			err = errDetached
		}
		exit(err)
	}()
	if err := s.greet(listener.Addr()); err != nil {
		return err
	}

	<-ctx.Done()
	if err := context.Cause(ctx); !errors.Is(err, errDetached) {
		return err
	}
	return nil
}

func listen(inherited bool) (net.Listener, error) {
	if inherited {
		return listenOn(os.Stdin)
	}
	return net.Listen("tcp", ":0")
}

func (s *server) greet(at net.Addr) error {
	g := Greeting{Protocol: protocol, Key: s.id.Key, GPUs: os.Getenv("CUDA_VISIBLE_DEVICES")}
	if tcp, ok := at.(*net.TCPAddr); ok {
		g.Port = tcp.Port
	}
	var err error
	if g.Host, err = os.Hostname(); err == nil {
		_, err = fmt.Println(encodeWord(g))
	}
	return err
}

func (s *server) handler(c config) http.Handler {
	mux := http.NewServeMux()
	Attach.handle(mux, s.attach)
	Stop.handle(mux, s.stop)
	Kill.handle(mux, s.kill)
	Signal.handle(mux, s.signal)
	Run.handle(mux, s.run)
	Call.handle(mux, s.call)
	ReservePort.handle(mux, s.ports.reserve)
	peers := NewClient(s.id, (&net.Dialer{Timeout: c.LostAfter}).DialContext, c.LostAfter)
	mux.Handle("/mirror/", mirror.Handler(peers))
	return mux
}

func (s *server) attach(ctx context.Context, peers Peers, send func(Done) error) error {
	defer s.exit(errDetached)
	s.unattached.Stop()
	s.id.Trust(peers...)
	if err := send(true); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

func (s *server) stop(context.Context, Done) (Done, error) {
	s.family.end(os.Getpid())
	s.ports.release()
	return true, nil
}

func (s *server) kill(context.Context, Done) (Done, error) {
	s.family.killAll(os.Getpid())
	return true, nil
}
