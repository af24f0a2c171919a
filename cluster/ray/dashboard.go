package ray

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/lockstep/lockstep/internal/hint"
)

const (
	patience      = 30 * time.Second // how long the dashboard may take to begin an answer
	outage        = 15 * time.Second // how long it may keep failing
	retryInterval = 100 * time.Millisecond
)

var client = &http.Client{
	Transport: &http.Transport{
		Proxy:                 http.ProxyFromEnvironment,
		DialContext:           (&net.Dialer{Timeout: patience / 3}).DialContext,
		TLSHandshakeTimeout:   patience / 3,
		ResponseHeaderTimeout: patience,
		IdleConnTimeout:       patience,
		MaxIdleConnsPerHost:   4,
	},
	// Following a redirect would turn a submission into a GET that seems to succeed.
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// A dashboard is a client of Ray's HTTP API.
type dashboard struct {
	url   *url.URL
	token string
}

func (d *dashboard) String() string { return "the Ray dashboard at " + d.url.Redacted() }

// connect finds the dashboard and checks that it will serve this client. It tries without a
// token first, because a cluster that needs none refuses requests that have one.
func connect(ctx context.Context, address, token string) (*dashboard, error) {
	u, err := findAddress(address)
	if err != nil {
		return nil, err
	}
	d := &dashboard{url: u}
	var version struct {
		Ray string `json:"ray_version"`
	}
	err = d.call(ctx, http.MethodGet, "/api/version", nil, &version)
	if unauthorized(err) {
		if d.token, err = findToken(token); err != nil {
			return nil, hint.With(err, tokenHint)
		}
		if d.token == "" {
			return nil, hint.With(fmt.Errorf("%v needs a token", d), tokenHint)
		}
		err = d.call(ctx, http.MethodGet, "/api/version", nil, &version)
	}
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case unauthorized(err):
		return nil, hint.With(fmt.Errorf("%v refused the token", d), tokenHint)
	case err != nil:
		return nil, hint.With(err, addressHint)
	case version.Ray == "":
		return nil, hint.With(fmt.Errorf("%s is not a Ray dashboard", u.Redacted()), addressHint)
	}
	return d, nil
}

// A refusal is a response other than 200.
type refusal struct {
	status int
	reason string
}

func (r refusal) Error() string {
	return strings.TrimSuffix(fmt.Sprintf("%d %s: %.300s", r.status, http.StatusText(r.status), r.reason), ": ")
}

// status returns the HTTP status that err reports, or 0.
func status(err error) int {
	r, _ := errors.AsType[refusal](err)
	return r.status
}

func unauthorized(err error) bool {
	return status(err) == http.StatusUnauthorized || status(err) == http.StatusForbidden
}

// call sends a request to a path, which may have a query. It stores the response in reply: as it
// is in a *[]byte, decoded from JSON in any other pointer, and not at all in nil.
func (d *dashboard) call(ctx context.Context, method, target string, body []byte, reply any) error {
	path, query, _ := strings.Cut(target, "?")
	u := d.url.JoinPath(path)
	u.RawQuery = query
	request, err := http.NewRequestWithContext(ctx, method, u.String(), bytes.NewReader(body))
	if err != nil {
		return err
	}
	if d.token != "" {
		request.Header.Set("Authorization", "Bearer "+d.token)
	}
	response, err := client.Do(request)
	if err != nil {
		return fmt.Errorf("no answer from %v: %w", d, errors.Unwrap(err)) // less the URL
	}
	defer response.Body.Close()

	text, err := io.ReadAll(response.Body)
	switch raw, isRaw := reply.(*[]byte); {
	case response.StatusCode != http.StatusOK:
		err = refusal{response.StatusCode, lastLine(string(text))}
	case isRaw:
		*raw = text
	case err == nil && reply != nil:
		err = json.Unmarshal(text, reply)
	}
	if err != nil {
		return fmt.Errorf("%v: %s %s: %w", d, method, path, err)
	}
	return nil
}

// retry is call for a request that is safe to repeat. It outlasts a short outage.
func (d *dashboard) retry(ctx context.Context, method, target string, body []byte, reply any) error {
	for start := time.Now(); ; {
		err := d.call(ctx, method, target, body, reply)
		if err == nil || !transient(err) || time.Since(start) > outage || sleep(ctx, retryInterval) != nil {
			return err
		}
	}
}

// transient reports whether a request that failed with err may succeed if it is sent again.
func transient(err error) bool {
	s := status(err)
	return s == 0 || s == http.StatusTooManyRequests || s >= http.StatusInternalServerError
}

// lastLine returns the end of a text, which is where a Python traceback names its cause.
func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return text[strings.LastIndexByte(text, '\n')+1:]
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
