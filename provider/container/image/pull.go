//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// pullResult is the result of a successful pull.
type pullResult struct {
	resolvedName
	// fingerprint is that of the pod's credential that worked, if it took one.
	fingerprint string
}

// proofs returns the grants that this pull earns a pod with these endpoints.
func (p pullResult) proofs(sources []endpoint) []string {
	if p.fingerprint == "" {
		return []string{everyone}
	}
	var proofs []string
	for _, from := range sources {
		for _, c := range from.credentials {
			if c.fingerprint() == p.fingerprint {
				proofs = append(proofs, c.proofs()...)
			}
		}
	}
	return proofs
}

// pull tries each endpoint with the pod's credentials, then with the node's, and
// anonymously if there are none.
func (s *Store) pull(ctx context.Context, name imageName, sources []endpoint, critical bool) (pullResult, error) {
	var failures []string
	// No other endpoint or credential makes an image smaller.
	var noSpace error
	for _, from := range sources {
		fail := func(text string) {
			if from.mirror != nil {
				text = "mirror " + from.host + ": " + text
			}
			if !slices.Contains(failures, text) {
				failures = append(failures, text)
			}
		}
		try := func(c credential, private bool) (resolvedName, bool) {
			if noSpace != nil {
				return resolvedName{}, false
			}
			to, err := s.pullFrom(ctx, name, from, c, &installation{name: name.String(), repository: name.repository(), private: private, critical: critical})
			switch {
			case errors.Is(err, errNoSpace):
				noSpace = err
			case err != nil:
				fail(c.redact(err.Error()))
			case len(failures) > 0:
				s.log.Info("pulled an image after failed tries", "image", name.String(), "failures", failures)
			}
			return to, err == nil
		}
		for _, c := range from.credentials {
			if to, ok := try(c, true); ok {
				return pullResult{to, c.fingerprint()}, nil
			}
		}
		shared, err := nodeCredentials(ctx, s.registries.dockerConfig, from.repository)
		if err != nil {
			fail(err.Error())
		}
		if len(shared)+len(from.credentials) == 0 {
			shared = []credential{{}}
		}
		for _, c := range shared {
			if to, ok := try(c, false); ok {
				return pullResult{resolvedName: to}, nil
			}
		}
		if noSpace != nil {
			return pullResult{}, noSpace
		}
		for _, problem := range from.problems {
			fail(problem)
		}
	}
	return pullResult{}, errors.New(strings.Join(failures, "; "))
}

func (s *Store) pullFrom(ctx context.Context, name imageName, from endpoint, c credential, in *installation) (resolvedName, error) {
	if err := ctx.Err(); err != nil {
		return resolvedName{}, err
	}
	remote, err := s.registries.connect(ctx, from, c)
	if err != nil {
		return resolvedName{}, fmt.Errorf("failed to resolve reference %q: %w", name, err)
	}
	// Registries do not count a HEAD against their rate limits. If it fails, the GET tells why.
	if _, known := s.lookUp(name.String()); known {
		head, err := remote.puller.Head(ctx, remote.reference(name))
		if errors.Is(err, errStalled) {
			return resolvedName{}, fmt.Errorf("failed to resolve reference %q: %w", name, err)
		} else if err == nil {
			if to, known := s.lookUp(name.at(head.Digest.String())); known {
				return to, nil
			}
		}
	}
	top, err := remote.puller.Get(ctx, remote.reference(name))
	if err != nil {
		return resolvedName{}, fmt.Errorf("failed to resolve reference %q: %w", name, err)
	}
	if to, known := s.lookUp(name.at(top.Digest.String())); known {
		return to, nil
	}
	img, blobs, err := remote.describe(ctx, top, s.registries.platforms)
	if err != nil {
		return resolvedName{}, err
	}
	in.remote = remote
	return resolvedName{Image: img.id, Digest: top.Digest.String()}, s.install(ctx, in, img, blobs)
}

func (s *Store) lookUp(name string) (resolvedName, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	to, known := s.catalog.Names[name]
	return to, known
}
