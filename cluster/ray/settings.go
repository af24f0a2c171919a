package ray

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

const (
	addressHint = "set RAY_ADDRESS to the dashboard's URL, such as http://HEAD:8265, or to a port forwarded to it"
	tokenHint   = "put what 'ray get-auth-token' prints on the head in RAY_AUTH_TOKEN or ~/.ray/auth_token"
)

// findAddress returns the dashboard's URL: the given one, or else the environment's.
func findAddress(address string) (*url.URL, error) {
	address = cmp.Or(address, os.Getenv("RAY_API_SERVER_ADDRESS"), os.Getenv("RAY_ADDRESS"))
	if address == "" {
		return nil, hint.With(errors.New("no address of a Ray cluster is set"), addressHint)
	}
	u, err := url.Parse(address)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" {
		address = address[strings.LastIndexByte(address, '@')+1:] // without any password
		return nil, hint.With(fmt.Errorf("%q is not the URL of a Ray dashboard, which Lockstep needs", address), addressHint)
	}
	return u, nil
}

// findToken returns the given token, or else the one that Ray's own client would send.
func findToken(token string) (string, error) {
	if token = cmp.Or(token, os.Getenv("RAY_AUTH_TOKEN")); token != "" {
		return strings.TrimSpace(token), nil
	}
	paths := []string{filepath.Join(os.Getenv("HOME"), ".ray", "auth_token")}
	if on, _ := strconv.ParseBool(os.Getenv("RAY_ENABLE_K8S_TOKEN_AUTH")); on {
		paths = slices.Insert(paths, 0, "/var/run/secrets/ray.io/serviceaccount/token")
	}
	named := os.Getenv("RAY_AUTH_TOKEN_PATH")
	if named != "" {
		paths = []string{named}
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err == nil {
			return strings.TrimSpace(string(text)), nil
		}
		if named != "" || !errors.Is(err, fs.ErrNotExist) {
			return "", fmt.Errorf("reading Ray's token: %w", err)
		}
	}
	return "", nil
}
