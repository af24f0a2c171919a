package lengths

import (
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"

	"github.com/lockstep/lockstep/internal/hint"
)

// Limits on input. Each is far above what a real data set needs.
const (
	maxRows     = math.MaxInt32
	maxLength   = math.MaxInt32
	maxRowBytes = 256 << 20 // of text: ten million tokens with their mask and labels
	maxNesting  = 1000      // of JSON values
)

const (
	fixCopy     = "copy or write the file again"
	fixTokenize = "tokenize the data first, as in dataset.map(lambda row: tokenizer(row[\"text\"])) " +
		"or with apply_chat_template for messages, " +
		"or name a column of token ids or lengths with --column"
)

var (
	errTooManyRows = hint.With(fmt.Errorf("more than %d rows", maxRows),
		"read the data set in parts")
	errRowTooLarge = hint.With(fmt.Errorf("a row of more than %d MiB", maxRowBytes>>20),
		"check that the file has one sample a row, or save it as Parquet")
	errCut = hint.With(errors.New("the file is cut short"), fixCopy)
)

// damaged reports that a file breaks the rules of its format.
func damaged(format string, args ...any) error {
	return hint.With(fmt.Errorf("the file is damaged: "+format, args...), fixCopy)
}

// readFailure explains an error from a stream that should have had more to give.
func readFailure(err error) error {
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errCut
	case hint.Of(err) != "":
		return err
	}
	return hint.With(fmt.Errorf("cannot read on: %w", err), fixCopy)
}

// A content is what a column was found to hold in place of tokens or a length.
type content string

const (
	aNull       content = "null"
	aText       content = "text"
	aNumber     content = "a single number"
	aList       content = "a list"
	aTextList   content = "a list of strings"
	aRecordList content = "a list of records"
	aNestedList content = "nested lists"
	aRecord     content = "a record"
	aBoolean    content = "true or false"
	aOtherType  content = "values of an unusual type"
)

// subject names a column in a message. Rows that are bare values have no column name.
func subject(column string) string {
	if column == "" {
		return "the row"
	}
	return "column " + strconv.Quote(column)
}

// holds reports that a column cannot give a length.
func holds(column string, c content) error {
	err := fmt.Errorf("%s holds %s", subject(column), c)
	switch c {
	case aNull:
		return hint.With(err, "remove such rows from the data set, with dataset.filter for example; "+
			"skipping them here would shift every later row number")
	case aText, aTextList, aRecordList:
		return hint.With(fmt.Errorf("%w, not token ids", err), "%s", fixTokenize)
	case aNestedList:
		return hint.With(fmt.Errorf("%w, not one list of token ids", err),
			"store one flat list a row; return_tensors=\"pt\" in a tokenizer adds a level")
	}
	return hint.With(err, "name a column of token id lists or of whole lengths with --column")
}

// notGroup reports that the group column cannot name a group.
func notGroup(column string, c content) error {
	return hint.With(fmt.Errorf("group %s holds %s", subject(column), c),
		"give every row an integer or a string there")
}

// errNoColumns refuses a column's name for a file of bare values.
func errNoColumns(column string) error {
	return hint.With(fmt.Errorf("no column %q: the rows are bare values", column),
		"name no column for this file")
}

// excerpt quotes the start of some text for a message.
func excerpt(text []byte) string {
	const most = 40
	if len(text) > most {
		return strconv.Quote(string(text[:most])) + "..."
	}
	return strconv.Quote(string(text))
}
