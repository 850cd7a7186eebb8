package tunnel

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"strings"
)

const (
	// MaxMessageSize is what the two bytes before a message's JSON can count.
	MaxMessageSize = math.MaxUint16
	// maxRefusalSize keeps a refusal within a message, even with every byte escaped.
	maxRefusalSize = 4 << 10
)

// Send writes one message.
func Send[Message any](w io.Writer, message Message) error {
	data, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if len(data) > MaxMessageSize {
		return fmt.Errorf("a message of %d bytes is too large for the tunnel, which takes %d", len(data), MaxMessageSize)
	}
	_, err = w.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(data))), data...))
	return err
}

// Receive reads one message, and nothing after it.
func Receive[Message any](r io.Reader) (message Message, err error) {
	var size uint16
	if err := binary.Read(r, binary.BigEndian, &size); err != nil {
		return message, err
	}
	data := make([]byte, size)
	if _, err := io.ReadFull(r, data); err != nil {
		return message, err
	}
	err = json.Unmarshal(data, &message)
	return message, err
}

// Refusal is the other end's answer that it will not or cannot do what was asked.
type Refusal struct {
	Message string `json:"message"`
}

func (r *Refusal) Error() string { return r.Message }

type answer[Result any] struct {
	Result  Result   `json:"result,omitzero"`
	Refusal *Refusal `json:"refusal,omitempty"`
}

// SendAnswer writes the result or, if there is an error, its text.
func SendAnswer[Result any](w io.Writer, result Result, err error) error {
	if err == nil {
		return Send(w, answer[Result]{Result: result})
	}
	text := err.Error()
	return Send(w, answer[Result]{Refusal: &Refusal{strings.ToValidUTF8(text[:min(len(text), maxRefusalSize)], "?")}})
}

// ReceiveAnswer reads what SendAnswer wrote. An error that was sent comes back as a [*Refusal].
func ReceiveAnswer[Result any](r io.Reader) (Result, error) {
	got, err := Receive[answer[Result]](r)
	switch {
	case err != nil:
		return got.Result, fmt.Errorf("read the answer: %w", err)
	case got.Refusal != nil:
		return got.Result, got.Refusal
	}
	return got.Result, nil
}
