package agent

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// Private describes a directory that a command has to itself while it runs.
type Private struct {
	Files      map[string]string
	Pipes      []string
	Paths      map[string]string
	SearchPath string
}

// create makes the directory, and returns the variables that lead to it, given the others. It
// must be removed even after an error.
func (p *Private) create(env []string, hear func(pipe string, data []byte)) (added []string, remove func(), err error) {
	directory, err := os.MkdirTemp("", "lockstep-")
	if err != nil {
		return nil, func() {}, err
	}
	var pipes []*output
	remove = func() {
		for _, pipe := range pipes {
			pipe.finish()
		}
		os.RemoveAll(directory)
	}
	for name, text := range p.Files {
		err = cmp.Or(err, os.WriteFile(filepath.Join(directory, name), []byte(text), 0o600))
	}
	for _, name := range p.Pipes {
		path := filepath.Join(directory, name)
		if err = cmp.Or(err, syscall.Mkfifo(path, 0o600)); err != nil {
			return nil, remove, err
		}
		// With a writer of its own, the pipe neither waits for the command's nor ends with it.
		fd, err := syscall.Open(path, syscall.O_RDWR|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
		if err != nil {
			return nil, remove, err
		}
		pipes = append(pipes, readOutput(os.NewFile(uintptr(fd), path), func(data []byte) { hear(name, data) }))
	}
	for name, path := range p.Paths {
		if !filepath.IsAbs(path) {
			path = filepath.Join(directory, path)
		}
		added = append(added, name+"="+path)
	}
	if p.SearchPath != "" {
		added = append(added, strings.TrimSuffix(p.SearchPath+"="+directory+":"+lookUp(env, p.SearchPath), ":"))
	}
	return added, remove, err
}

// lookUp returns the last value of a variable.
func lookUp(env []string, name string) (value string) {
	for _, pair := range env {
		if v, ok := strings.CutPrefix(pair, name+"="); ok {
			value = v
		}
	}
	return value
}
