package launch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/label"
)

// makeLogFolder makes a folder in dir that no other run has, even one with the same id.
func makeLogFolder(dir, id string) (folder string, err error) {
	if dir == "" {
		return "", nil
	}
	if dir, err = filepath.Abs(dir); err == nil {
		err = os.MkdirAll(dir, 0o777)
	}
	for run := 0; err == nil; run++ {
		folder = filepath.Join(dir, fmt.Sprintf("%s_%d", fileName(id), run))
		if err = os.Mkdir(folder, 0o777); err == nil {
			return folder, nil
		} else if errors.Is(err, fs.ErrExist) {
			err = nil
		}
	}
	return "", hint.With(fmt.Errorf("cannot keep logs: %w", err), "give {LogDir} a folder that you can write to")
}

// logFolder is laid out as torchrun's is.
func (l *launcher) logFolder(w *world, p place) string {
	return filepath.Join(l.logs, fmt.Sprintf("attempt_%d", w.attempt), strconv.Itoa(p.global))
}

func fileName(text string) string { return strings.ReplaceAll(text, "/", "_") }

// A logFile warns of its first failure and then discards, since a full disk must not end training.
type logFile struct {
	file    *os.File
	console *label.Console
	broken  bool
}

func openLog(folder, name string, console *label.Console) *logFile {
	log := &logFile{console: console}
	err := os.MkdirAll(folder, 0o777)
	if err == nil {
		log.file, err = os.Create(filepath.Join(folder, name))
	}
	log.check(err)
	return log
}

func (l *logFile) check(err error) {
	if err != nil && !l.broken {
		l.broken = true
		l.console.Printf("warning: a log is incomplete: %v", err)
	}
}

func (l *logFile) Write(p []byte) (int, error) {
	if !l.broken {
		_, err := l.file.Write(p)
		l.check(err)
	}
	return len(p), nil
}

func (l *logFile) Close() error {
	l.check(l.file.Close())
	return nil
}
