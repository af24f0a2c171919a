package lengths

import (
	"bytes"
	"errors"
	"path/filepath"
	"strings"
	"unicode"

	"github.com/lockstep/lockstep/internal/hint"
)

// A reader turns an input of one format into a file's blocks.
type reader func(*file, *input) error

// sniff picks the reader from an input's first bytes. The name only breaks ties.
func (f *file) sniff(in *input) reader {
	switch {
	case in.starts(parquetMagic):
		return readParquet
	case in.starts(arrowFileMagic), in.starts(arrowStreamMagic):
		return readArrow
	case in.starts(npyMagic):
		return readNpy
	case in.starts(megatronMagic):
		return readMegatron
	case in.starts("version https://git-lfs"):
		return refuse("this is a Git LFS pointer, not the data", "run git lfs pull")
	case in.starts("\xfd7zXZ\x00"):
		return refuse("xz compression is not supported", "decompress it on the way, as in <(xzcat FILE)")
	case in.starts("\x04\x22\x4d\x18"):
		return refuse("lz4 compression is not supported", "decompress it on the way, as in <(lz4cat FILE)")
	case in.starts("PK\x03\x04"):
		return refuse("this is a zip archive, such as .zip, .npz, .pt or .xlsx",
			"unpack it, or save the lengths with numpy.save or as CSV")
	}

	in.decodeText()
	return sniffText(in, extension(f.path), f.Column != "")
}

func sniffText(in *input, ext string, named bool) reader {
	first, rest := firstLine(in.head)
	isTable := ext == ".csv" || ext == ".tsv"
	switch {
	case isBinary(first):
		return refuse("the format is not known",
			"give JSON Lines, JSON, CSV, Parquet, Arrow, .npy, a Megatron .idx, or one length a line")
	case len(first) == 0:
		return readPlain
	case isTable && named:
		return readCSV
	case isTable && string(first) == "0":
		return refuse("the first line, 0, may be a length or the name that pandas gives a column",
			"pass --column 0 if it is a name, or end the file's name in .txt if it is a length")
	case isNumber(first):
		return readPlain
	case first[0] == '{', first[0] != '[' && formats[ext] == "JSON":
		return readJSONLines
	case first[0] != '[', isTable && bytes.ContainsFunc(first, unicode.IsLetter):
		return readCSV
	case closesList(first) && len(bytes.TrimLeft(rest, blanks)) > 0,
		rest == nil && !in.whole && ext == ".jsonl" && !bytes.ContainsRune(first, '{'):
		return readJSONLines // a list of tokens on each line
	case ext == ".jsonl" && closesList(first) && !bytes.ContainsAny(first[1:], "[{\""):
		return refuse("its only line may be one row's tokens, or the lengths of all rows",
			`end the file's name in .json if they are lengths, or write {"input_ids": [...]}`)
	}
	return readJSONArray
}

// firstLine returns the first line that is neither blank nor a comment, and the text after it.
func firstLine(text []byte) (line, rest []byte) {
	for rest = text; len(rest) > 0; {
		if line, rest = nextLine(rest); len(line) > 0 && !isComment(line) {
			return line, rest
		}
	}
	return nil, nil
}

func refuse(cause, fix string) reader {
	return func(*file, *input) error { return hint.With(errors.New(cause), "%s", fix) }
}

// extension returns the lower-case ending that names a file's format: .csv for a.CSV.gz.
func extension(path string) string {
	path = strings.ToLower(path)
	switch ext := filepath.Ext(path); ext {
	case ".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4":
		return filepath.Ext(strings.TrimSuffix(path, ext))
	default:
		return ext
	}
}

func isBinary(line []byte) bool {
	return bytes.ContainsFunc(line[:min(len(line), 64)], func(r rune) bool { return r < '\t' })
}

// closesList reports whether a line is one whole JSON value.
func closesList(line []byte) bool {
	s := scanner{text: line}
	return s.skipValue(0) == nil && s.atEnd()
}
