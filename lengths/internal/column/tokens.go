package column

import (
	"bytes"
	"fmt"
	"iter"
	"math"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

// IgnoredLabel is the label of a token that the loss leaves out.
const IgnoredLabel = -100

// labelNames are the columns that say which tokens have a label: the labels themselves, and then
// the loss masks. The Python package lists the same masks as LOSS_MASKS.
var labelNames = []string{
	"labels", "completion_mask", "assistant_masks", "assistant_mask", "response_mask", "action_mask",
	"loss_mask", "loss_masks", "label_mask", "labels_mask",
}

// labelColumns returns the names that a term's labels and loss masks have in a file, or would
// have. They take the same prefix as the term's attention mask. It returns nil if the term's
// list is known not to hold token ids.
func labelColumns(columns []string, t Term) ([]string, error) {
	term := canonical(t.Name)
	if strings.HasSuffix(term, "labels") || strings.Contains(term, "mask") {
		return nil, nil
	}
	names := make([]string, len(labelNames))
	for i, name := range labelNames {
		var err error
		if names[i], err = optionalColumn(columns, strings.Replace(maskName(term), attentionMask, name, 1)); err != nil {
			return nil, err
		}
	}
	return names, nil
}

// SplitList yields the items of a flat list, given the text between its brackets. Commas separate
// the items, or blanks do if there is no comma.
func SplitList(inner []byte) iter.Seq[[]byte] {
	if bytes.IndexByte(inner, ',') >= 0 {
		return bytes.SplitSeq(inner, []byte(","))
	}
	return bytes.FieldsSeq(inner)
}

// AppendItems decodes a flat list that a reader has checked, in the spelling of JSON, Python or
// NumPy.
func AppendItems(items []float64, list []byte) []float64 {
	for text := range SplitList(list[1 : len(list)-1]) {
		items = append(items, ParseItem(bytes.TrimSpace(text)))
	}
	return items
}

// ParseItem decodes one item of a list. True and false become 1 and 0, and null becomes NaN.
func ParseItem(text []byte) float64 {
	if n, ok := SmallInteger(text); ok {
		return float64(n)
	}
	switch string(text) {
	case "-100": // the commonest label
		return IgnoredLabel
	case "true", "True":
		return 1
	case "false", "False":
		return 0
	}
	number, err := strconv.ParseFloat(string(text), 64)
	if err != nil {
		return math.NaN()
	}
	return number
}

// IsTokenID reports whether a list's item can be a token id.
func IsTokenID(item float64) bool {
	return 0 <= item && item <= math.MaxInt32 && item == math.Trunc(item)
}

// BadItem reports that an item of a list is not what its column needs.
func BadItem(column string, index int, item float64, want string) error {
	text := strconv.FormatFloat(item, 'f', -1, 64)
	if math.IsNaN(item) {
		text = "null or NaN"
	}
	return hint.With(fmt.Errorf("%s holds %s at index %d, not %s", Subject(column), text, index, want),
		"correct the row, or remove it from the dataset")
}

// NotLabels reports that a column of labels, or a loss mask, lacks an item for each token.
func NotLabels(column string, v *Value, tokens int) error {
	err := fmt.Errorf("%s holds %s, not a list with an item for each token", Subject(column), v.Content)
	if v.Content == List {
		err = fmt.Errorf("%s has a length of %d, but the tokens have a length of %d", Subject(column), v.Tally.Items, tokens)
	}
	return hint.With(err, "store one item for each token, unshifted, as a causal language model needs; "+
		"for any other model, give only the rows' lengths")
}
