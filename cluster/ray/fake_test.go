package ray

import (
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/google/renameio/v2"
)

// A fake is a dashboard whose packages and logs are files in one directory, and whose jobs run nothing.
type fake struct {
	*httptest.Server
	directory string

	mu      sync.Mutex
	token   string // that it demands
	job     record // of any job, once Status is set
	deaf    int    // how many more requests to stop it ignores
	uploads int
	leased  []string // the packages that were asked for
}

func newFake(t *testing.T) *fake {
	for _, name := range []string{"ADDRESS", "API_SERVER_ADDRESS", "AUTH_TOKEN", "AUTH_TOKEN_PATH", "ENABLE_K8S_TOKEN_AUTH"} {
		t.Setenv("RAY_"+name, "")
	}
	t.Setenv("HOME", t.TempDir())

	f := &fake{directory: t.TempDir()}
	mux := http.NewServeMux()
	for pattern, file := range map[string]string{"GET /api/v0/nodes": "state.json", "GET /nodes": "summary.json"} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			http.ServeFile(w, r, filepath.Join("testdata", file))
		})
	}
	mux.HandleFunc("GET /api/version", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"version": "4", "ray_version": "2.61.0"}`)
	})
	mux.HandleFunc("GET "+packages+"{name}", func(w http.ResponseWriter, r *http.Request) {
		f.with(func() { f.leased = append(f.leased, r.PathValue("name")) })
		http.ServeFile(w, r, filepath.Join(f.directory, r.PathValue("name")))
	})
	mux.HandleFunc("PUT "+packages+"{name}", func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil || renameio.WriteFile(filepath.Join(f.directory, r.PathValue("name")), body, 0o644) != nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
		f.with(func() { f.uploads++ })
	})
	mux.HandleFunc("POST /api/jobs/{$}", func(http.ResponseWriter, *http.Request) {
		f.with(func() { f.job.Status = cmp.Or(f.job.Status, "PENDING") })
	})
	mux.HandleFunc("GET /api/jobs/{id}", func(w http.ResponseWriter, _ *http.Request) {
		f.with(func() { _ = json.NewEncoder(w).Encode(f.job) })
	})
	mux.HandleFunc("POST /api/jobs/{id}/stop", func(http.ResponseWriter, *http.Request) {
		f.with(func() {
			if f.deaf--; f.deaf < 0 {
				f.job.Status = "STOPPED"
			}
		})
	})
	mux.HandleFunc("GET /api/v0/logs/file", func(w http.ResponseWriter, r *http.Request) {
		log, err := os.ReadFile(filepath.Join(f.directory, r.FormValue("filename")))
		if err != nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
		_, _ = w.Write(log)
	})

	f.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var token string
		f.with(func() { token = f.token })
		switch got := r.Header.Get("Authorization"); {
		case (got == "") != (token == ""): // Like Ray, it also refuses a token that it does not need.
			w.WriteHeader(http.StatusUnauthorized)
		case got != "" && got != "Bearer "+token:
			w.WriteHeader(http.StatusForbidden)
		default:
			mux.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(f.Close)
	return f
}

func (f *fake) with(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}
