package registry

import (
	"context"
	"errors"

	v1 "k8s.io/api/core/v1"
)

// Request asks for a container's image.
type Request struct {
	Name   string
	Policy v1.PullPolicy
	// Critical says that the node needs the pod, so a store may spend its reserve on the image.
	Critical bool
	// Authorized says that the pod has run this very image, and need not prove its right to it again.
	Authorized bool
	// Advice is added to the message of a failed pull.
	Advice string
	// Secrets gives the pod's pull secrets. It is called only when they are needed.
	Secrets func(context.Context) []*v1.Secret
	Event   func(warning bool, reason, message string)
}

func (r Request) event(warning bool, reason, message string) {
	if r.Event != nil {
		r.Event(warning, reason, message)
	}
}

func (r Request) refuse(event, reason, message string) error {
	r.event(true, event, message)
	return &Error{Reason: reason, Err: errors.New(message)}
}

// The reasons for which a container waits for its image.
const (
	ReasonPull        = "ErrImagePull"
	ReasonNeverPull   = "ErrImageNeverPull"
	ReasonInvalidName = "InvalidImageName"
)

// Error says why an image cannot be had. Its text is the container's waiting message.
type Error struct {
	Reason string
	Err    error
}

func (e *Error) Error() string { return e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }
