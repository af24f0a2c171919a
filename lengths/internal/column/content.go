// Package column chooses the columns that give a row's length, and says what they may hold.
package column

import (
	"fmt"
	"strconv"

	"github.com/lockstep/lockstep/internal/hint"
)

// A Content is what a column was found to hold in place of tokens or a length.
type Content string

// The contents, in the words that messages use.
const (
	Null       Content = "null"
	Text       Content = "text"
	Number     Content = "a single number"
	List       Content = "a list"
	TextList   Content = "a list of strings"
	RecordList Content = "a list of records"
	NestedList Content = "nested lists"
	Record     Content = "a record"
	Boolean    Content = "true or false"
	OtherType  Content = "values of an unusual type"
)

// Subject names a column in a message. Rows that are bare values have no column name.
func Subject(column string) string {
	if column == "" {
		return "the row"
	}
	return "column " + strconv.Quote(column)
}

// Holds reports that a column cannot give a length.
func Holds(column string, c Content) error {
	err := fmt.Errorf("%s holds %s", Subject(column), c)
	switch c {
	case Null:
		return hint.With(err, "remove such rows from the dataset, with dataset.filter for example; "+
			"skipping them here would shift every later row number")
	case Text, TextList, RecordList:
		return hint.With(fmt.Errorf("%w, not token ids", err), fixTokenize)
	case NestedList:
		return hint.With(fmt.Errorf("%w, not one list of token ids", err),
			"store one flat list a row; return_tensors=\"pt\" in a tokenizer adds a level, "+
				"and so does saving a dict of columns as one JSON object")
	case Record:
		return hint.With(err, "name a column of token ids or lengths with {Column}; from pandas, write JSON with orient=\"records\"")
	}
	return hint.With(err, "name a column of token id lists or of whole lengths with {Column}")
}

// NotGroup reports that the group column cannot name a group.
func NotGroup(column string, c Content) error {
	return hint.With(fmt.Errorf("group %s holds %s", Subject(column), c),
		"give every row an integer or a string there")
}

// errNoColumns refuses a column's name for a file of bare values.
func errNoColumns(column string) error {
	return hint.With(fmt.Errorf("no column %q: the rows are bare values", column),
		"name no column for this file")
}

const fixTokenize = "tokenize the data first, as in dataset.map(lambda row: tokenizer(row[\"text\"])) " +
	"or with apply_chat_template for messages, or name a column of token ids or lengths with {Column}"

// A Value is what is kept of one row of one column.
type Value struct {
	Content Content // empty where the row lacks the column
	Text    []byte  // a string, or a number or a list as it is written
	Integer int64   // a number that has no text
	Tally   Tally   // of a list
}
