//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

type pulled struct {
	target
	// fingerprint is that of the pod's credential that worked, if it took one.
	fingerprint string
}

// proofs returns what a pod with these sources has shown by this pull.
func (p pulled) proofs(sources []source) []string {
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

// pull tries each source with the pod's credentials, then with the node's, and
// anonymously if there are none.
func (s *Store) pull(ctx context.Context, name imageName, sources []source) (pulled, error) {
	var failures []string
	for _, from := range sources {
		fail := func(text string) {
			if from.mirror != nil {
				text = "mirror " + from.host + ": " + text
			}
			if !slices.Contains(failures, text) {
				failures = append(failures, text)
			}
		}
		try := func(c credential) (target, bool) {
			to, err := s.pullFrom(ctx, name, from, c)
			if err != nil {
				fail(c.redact(err.Error()))
			} else if len(failures) > 0 {
				s.log.Info("Pulled an image after failed tries", "image", name.String(), "failures", failures)
			}
			return to, err == nil
		}
		for _, c := range from.credentials {
			if to, ok := try(c); ok {
				return pulled{to, c.fingerprint()}, nil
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
			if to, ok := try(c); ok {
				return pulled{target: to}, nil
			}
		}
		for _, fault := range from.faults {
			fail(fault)
		}
	}
	return pulled{}, errors.New(strings.Join(failures, "; "))
}

func (s *Store) pullFrom(ctx context.Context, name imageName, from source, c credential) (target, error) {
	if err := ctx.Err(); err != nil {
		return target{}, err
	}
	remote, err := s.registries.connect(from, c)
	if err != nil {
		return target{}, err
	}
	// Registries do not count a HEAD against their rate limits. If it fails, the GET tells why.
	if _, known := s.lookUp(name.String()); known {
		head, err := remote.puller.Head(ctx, remote.reference(name))
		if errors.Is(err, errStalled) {
			return target{}, fmt.Errorf("failed to resolve reference %q: %w", name, err)
		} else if err == nil {
			if to, known := s.lookUp(name.at(head.Digest.String())); known {
				return to, nil
			}
		}
	}
	top, err := remote.puller.Get(ctx, remote.reference(name))
	if err != nil {
		return target{}, fmt.Errorf("failed to resolve reference %q: %w", name, err)
	}
	if to, known := s.lookUp(name.at(top.Digest.String())); known {
		return to, nil
	}
	img, blobs, err := remote.describe(ctx, top, s.registries.platforms)
	if err != nil {
		return target{}, err
	}
	return target{Image: img.id, Digest: top.Digest.String()}, s.install(ctx, remote, img, blobs)
}

func (s *Store) lookUp(name string) (target, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	to, known := s.catalog.Names[name]
	return to, known
}

// install fetches the layers that are missing and puts the image in place.
// After a failure, the layers that did arrive stay for the next try.
func (s *Store) install(ctx context.Context, remote *repository, img *storedImage, blobs []blob) error {
	if err := checkPulledSize(blobs, s.maxSize); err != nil {
		return err
	}
	s.mu.Lock()
	s.hold(img.Layers, 1)
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.hold(img.Layers, -1)
	}()

	room := &allowance{limit: s.maxSize}
	group, groupCtx := errgroup.WithContext(ctx)
	for _, b := range blobs {
		group.Go(func() error { return s.ensureLayer(groupCtx, remote, b, room) })
	}
	if err := group.Wait(); err != nil {
		return err
	}

	dir, err := s.stage()
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := restoreParents(filepath.Join(dir, treeDir), s.trees(img)); err != nil {
		return err
	}
	if err := seal(dir, img); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.images[img.id] != nil {
		return nil
	}
	if err := os.Rename(dir, s.path(imagesDir, img.id)); err != nil {
		return err
	}
	img.used = time.Now()
	s.images[img.id] = img
	s.hold(img.Layers, 1)
	return nil
}
