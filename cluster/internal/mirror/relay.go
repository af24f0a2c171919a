package mirror

import (
	"bufio"
	"context"
	"encoding/gob"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path/filepath"

	"github.com/lockstep/lockstep/internal/hint"
)

// A request is POST /mirror/STEP?dst=PATH. Its body is the same for every node: an order in
// gob, then whatever the step adds. The reply is the answers of the node and of those after
// it, in gob.
const routeHeader = "Mirror-Route" // the nodes after this one, in JSON

type step string

const (
	survey  step = "survey"
	compare step = "compare"
	deliver step = "deliver"
)

// An order starts every request.
type order struct {
	CopyID   string
	Manifest manifest
	Files    []set // what each node of the route is to compare or to write
}

// An answer is one node's outcome of a step.
type answer struct {
	Stamp         stamp // after survey and deliver
	Matches       set   // files of the right size after survey, and content after compare
	Failure, Hint string
}

func (a *answer) fail(err error) { a.Failure, a.Hint = err.Error(), hint.Of(err) }

// A visit is a request as one node sees it.
type visit struct {
	manifest manifest
	dst      string
	copyID   string
	files    set
	body     *bufio.Reader // what follows the order
}

// Handler serves a node's side of copies, under /mirror/. It reaches other nodes with peers.
// It writes wherever it is asked to, so its server must authenticate callers.
func Handler(peers *http.Client) http.Handler {
	mux := http.NewServeMux()
	for _, r := range []relay{
		{peers, survey, (*visit).survey},
		{peers, compare, (*visit).compare},
		{peers, deliver, (*visit).deliver},
	} {
		mux.Handle("POST /mirror/"+string(r.step), r)
	}
	return mux
}

// A relay performs a step while it passes the request on to the rest of the route.
type relay struct {
	peers   *http.Client
	step    step
	perform func(*visit, context.Context) (answer, error)
}

func (rl relay) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var rest []Target
	dst := r.URL.Query().Get("dst")
	if json.Unmarshal([]byte(r.Header.Get(routeHeader)), &rest) != nil || !filepath.IsAbs(dst) {
		http.Error(w, "a copy needs a route and an absolute destination", http.StatusBadRequest)
		return
	}
	onward, answers := call(r.Context(), rl.peers, rl.step, dst, rest)

	var own answer
	v, err := readOrder(io.TeeReader(r.Body, lenient{onward}), filepath.Clean(dst), len(rest))
	if err == nil {
		own, err = rl.perform(v, r.Context())
	}
	if err != nil {
		own.fail(err)
	}

	// Whatever happened here, pass on the remainder for as long as the next node listens.
	_, err = io.Copy(onward, r.Body)
	onward.CloseWithError(err)
	_ = gob.NewEncoder(w).Encode(append([]answer{own}, <-answers...)) // The caller sees any failure.
}

// readOrder starts the visit to a node that has so many others after it.
func readOrder(body io.Reader, dst string, after int) (*visit, error) {
	buffered := bufio.NewReaderSize(body, 32<<10) // Given a buffer, gob reads no more than it needs.
	var o order
	if err := gob.NewDecoder(buffered).Decode(&o); err != nil {
		return nil, fmt.Errorf("reading the manifest: %w", err)
	}
	if len(o.Files) <= after {
		return nil, errors.New("the route is longer than the order")
	}
	return &visit{o.Manifest, dst, o.CopyID, o.Files[len(o.Files)-1-after], buffered}, o.Manifest.validate()
}

// lenient ignores a writer's errors, so that losing the next node does not fail this one.
type lenient struct{ io.Writer }

func (l lenient) Write(p []byte) (int, error) {
	_, _ = l.Writer.Write(p)
	return len(p), nil
}

// call starts a request down a route. The body takes writes until the route has answered.
// The answers are in the route's order, and stop short after that of a lost node.
func call(ctx context.Context, client *http.Client, s step, dst string, route []Target) (*io.PipeWriter, <-chan []answer) {
	reader, body := io.Pipe()
	done := make(chan []answer, 1)
	if len(route) == 0 {
		reader.Close()
		close(done)
		return body, done
	}
	go func() {
		answers, err := post(ctx, client, s, dst, route, reader)
		reader.Close()
		if err != nil {
			answers = make([]answer, 1)
			answers[0].fail(hint.With(fmt.Errorf("lost while copying %s: %w", dst, err),
				"check that it is up and that the other nodes can reach it, then copy again"))
		}
		done <- answers
	}()
	return body, done
}

func post(ctx context.Context, client *http.Client, s step, dst string, route []Target, body io.Reader) ([]answer, error) {
	rest, err := json.Marshal(route[1:])
	if err != nil {
		return nil, err
	}
	address := fmt.Sprintf("%s/mirror/%s?dst=%s", route[0].URL, s, url.QueryEscape(dst))
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, address, body)
	if err != nil {
		return nil, err
	}
	request.Header.Set(routeHeader, string(rest))
	response, err := client.Do(request)
	if err != nil {
		return nil, cause(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("it answered %s", response.Status)
	}
	var answers []answer
	if err := gob.NewDecoder(response.Body).Decode(&answers); err != nil {
		return nil, err
	}
	if len(answers) == 0 || len(answers) > len(route) {
		return nil, fmt.Errorf("it gave %d answers for %d nodes", len(answers), len(route))
	}
	return answers, nil
}
