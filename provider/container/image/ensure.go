//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	v1 "k8s.io/api/core/v1"
)

// ensure applies the pull policy. It returns the image pinned, and its repository@digest.
func (s *Store) ensure(ctx context.Context, request Request) (*storedImage, string, error) {
	// The caller's span gives a tracer that does nothing outside a trace.
	ctx, span := trace.SpanFromContext(ctx).TracerProvider().Tracer("vkubelet").Start(ctx, "pull",
		trace.WithAttributes(attribute.String("container.image.name", request.Name)))
	defer span.End()
	img, digest, err := s.findOrPull(ctx, request)
	if err != nil {
		span.SetStatus(codes.Error, strings.ToValidUTF8(err.Error(), "?"))
	}
	return img, digest, err
}

func (s *Store) findOrPull(ctx context.Context, request Request) (*storedImage, string, error) {
	name, err := parseName(request.Name)
	if err != nil {
		return nil, "", request.refuse("InspectFailed", ReasonInvalidName, fmt.Sprintf("Failed to apply default image tag %q: %v", request.Name, err))
	}
	sources := sync.OnceValue(func() []endpoint {
		var secrets []*v1.Secret
		if request.Secrets != nil {
			secrets = request.Secrets(ctx)
		}
		return s.registries.sources(name, keyringOf(secrets))
	})

	if request.Policy != v1.PullAlways {
		img, to := s.pinPresent(name, nil, request.Authorized)
		if img == nil && to.Image != "" {
			img, to = s.pinPresent(name, proofsOf(sources()), false)
		}
		if img != nil {
			trace.SpanFromContext(ctx).SetAttributes(attribute.Bool("vkubelet.image.present", true))
			request.event(false, "Pulled", fmt.Sprintf("Container image %q already present on machine", request.Name))
			return img, name.at(to.Digest), nil
		}
	}
	if request.Policy == v1.PullNever {
		return nil, "", request.refuse(ReasonNeverPull, ReasonNeverPull, fmt.Sprintf("Container image %q is not present with pull policy of Never", request.Name))
	}

	request.event(false, "Pulling", fmt.Sprintf("Pulling image %q", request.Name))
	began := time.Now()
	img, to, err := s.pullAndPin(ctx, name, sources(), request.Critical)
	if err != nil {
		if ctx.Err() != nil {
			return nil, "", ctx.Err()
		}
		err = fmt.Errorf("failed to pull and unpack image %q: %w", name, err)
		request.event(true, "Failed", fmt.Sprintf("Failed to pull image %q: %v", request.Name, err))
		return nil, "", &Error{Reason: ReasonPull, Err: err}
	}
	took := time.Since(began).Truncate(time.Millisecond)
	request.event(false, "Pulled", fmt.Sprintf("Successfully pulled image %q in %v (%v including waiting). Image size: %d bytes.", request.Name, took, took, img.Size))
	return img, name.at(to.Digest), nil
}

// pinPresent pins the named image if it is here, and the caller is authorized or the
// proofs give the right to it. The resolved name is set whenever it is here.
func (s *Store) pinPresent(name imageName, proofs []string, authorized bool) (*storedImage, resolvedName) {
	s.mu.Lock()
	defer s.mu.Unlock()
	to := s.catalog.Names[name.String()]
	img := s.images[to.Image]
	if img == nil || !authorized && !s.catalog.allows(to.Image, name.repository(), proofs) {
		return nil, to
	}
	img.pins++
	return img, to
}

func (s *Store) pullAndPin(ctx context.Context, name imageName, sources []endpoint, critical bool) (*storedImage, resolvedName, error) {
	// Pods share a pull only if they have the same credentials, and are both critical or both not.
	key := []string{name.String(), strconv.FormatBool(critical)}
	for _, from := range sources {
		for _, c := range from.credentials {
			key = append(key, from.repository, c.fingerprint())
		}
	}
	for {
		result, _, err := s.pulls.do(ctx, strings.Join(key, " "), func(ctx context.Context) (pullResult, error) { return s.pull(ctx, name, sources, critical) })
		if err != nil {
			return nil, resolvedName{}, err
		}
		s.mu.Lock()
		img := s.images[result.Image]
		if img == nil { // collected in the moment since the pull ended
			s.mu.Unlock()
			continue
		}
		img.pins++
		changed := s.catalog.addPull(name, result.resolvedName, result.proofs(sources))
		s.mu.Unlock()
		if changed {
			s.catalogChanged()
		}
		return img, result.resolvedName, nil
	}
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
