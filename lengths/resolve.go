package lengths

import "errors"

// A listing is the files that some paths stand for.
type listing struct {
	files    []string
	warnings []string
}

func resolve(paths []string, _ string) (*listing, error) {
	if len(paths) == 0 {
		return nil, errors.New("no data given")
	}
	return &listing{files: paths}, nil
}
