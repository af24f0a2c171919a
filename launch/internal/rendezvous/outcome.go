package rendezvous

import (
	"encoding/json"

	"github.com/lockstep/lockstep/internal/hint"
)

// An Outcome says how a job has ended.
type Outcome struct {
	// Failure is nil if the job has succeeded.
	Failure *Failure `json:",omitempty"`
	// Summary is any JSON that the host's caller wants the members' callers to have.
	Summary json.RawMessage `json:",omitempty"`
}

// A Failure is an error that can be sent to another launcher.
type Failure struct {
	// Code is the code that the launcher should exit with.
	Code int
	// Rank is the rank at fault, or -1. Where is the line of code that the rank was on, if that is known.
	Rank  int
	Where string
	// Message says what went wrong. Fix says what to do about it, and may be nil.
	Message, Fix Text
}

// NewFailure returns a failure with the message and the fix of err, which blames no rank and has the exit code 1.
func NewFailure(err error) *Failure {
	return &Failure{Code: 1, Rank: -1, Message: Text(hint.Message(err)), Fix: Text(hint.Fix(err))}
}

func (f *Failure) Error() string { return hint.Text(f.Message).String() }

// A Text is a [hint.Text] that keeps its line breaks and its names of options when it is sent, so that
// the receiver can print each option as a flag. Any other term is sent as plain text.
type Text hint.Text

// A textPart is one element of a Text in JSON. At most one of its fields is set.
type textPart struct {
	Text   string `json:",omitempty"`
	Option string `json:",omitempty"`
	Break  bool   `json:",omitempty"`
}

// MarshalJSON implements [json.Marshaler].
func (t Text) MarshalJSON() ([]byte, error) {
	var parts []textPart
	for _, part := range t {
		if option, ok := part.(hint.Option); ok {
			parts = append(parts, textPart{Option: string(option)})
		} else if part == hint.Break {
			parts = append(parts, textPart{Break: true})
		} else {
			parts = append(parts, textPart{Text: hint.Text{part}.String()})
		}
	}
	return json.Marshal(parts)
}

// UnmarshalJSON implements [json.Unmarshaler].
func (t *Text) UnmarshalJSON(data []byte) error {
	var parts []textPart
	if err := json.Unmarshal(data, &parts); err != nil {
		return err
	}
	*t = nil
	for _, part := range parts {
		switch {
		case part.Break:
			*t = append(*t, hint.Break)
		case part.Option != "":
			*t = append(*t, hint.Option(part.Option))
		default:
			*t = append(*t, part.Text)
		}
	}
	return nil
}
