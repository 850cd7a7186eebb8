package registry

import (
	"context"
	"errors"
)

// Store is where a provider keeps the images that a Puller brings. Its methods are called
// concurrently. An image that is pinned stays until the provider unpins it.
type Store interface {
	// LookUp takes a repository:tag or a repository@digest, and finds only images that are here.
	LookUp(name string) (to Resolved, found bool)
	// PinPresent pins the named image if it is here, and allowed accepts the grants of the name's
	// repository. The result is set whenever the image is here.
	PinPresent(name Name, allowed func(Grants) bool) (to Resolved, pinned bool)
	// Install brings an image here, if it is not.
	Install(ctx context.Context, download Download) error
	// PinPulled pins an image, notes what the name led to, and adds the proofs to the repository's
	// grants. It returns Description.Size, or false if the image has gone since the pull.
	PinPulled(name Name, to Resolved, proofs []string) (size int64, pinned bool)
}

// ErrNoSpace is wrapped by a Store that has no room for an image. It ends the pull at once.
var ErrNoSpace = errors.New("no space left for the image")

// Resolved is what a name led to at its last pull. Stores save it as JSON.
type Resolved struct {
	// Image is Description.ID.
	Image string
	// Digest is that of the manifest or index which the name led to.
	Digest string
}

// Download is an image that a registry offers.
type Download struct {
	// Name is the image's own, even where the source is a mirror.
	Name   Name
	Image  *Description
	Source Source
	// Private says that the pull takes a pod's Secret.
	Private bool
	// Critical is as in Request.
	Critical bool
}
