package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// A name that no page shows belongs in an internal package.
func TestTheDocsShowWhatIsExported(t *testing.T) {
	var docs []byte
	pages, _ := filepath.Glob("../../docs/*.md")
	for _, page := range pages {
		text, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		docs = append(docs, text...)
	}
	shown := map[string]bool{}
	for _, code := range regexp.MustCompile("(?s)```.*?```|`[^`]*`").FindAll(docs, -1) {
		for _, name := range regexp.MustCompile(`\w+`).FindAll(code, -1) {
			shown[string(name)] = true
		}
	}

	top, _ := filepath.Glob("../../*/*.go")
	engines, _ := filepath.Glob("../../cluster/*/*.go")
	if len(top) == 0 || len(engines) == 0 {
		t.Fatal("the packages have moved")
	}
	for _, path := range append(top, engines...) {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		for name := range file.Scope.Objects { //nolint:staticcheck // top-level names need no types
			if ast.IsExported(name) && !shown[name] {
				t.Errorf("%s exports %s", path, name)
			}
		}
	}
}
