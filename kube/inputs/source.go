package inputs

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube"
)

// Kind is the kind of a Source.
type Kind string

// The kinds of object that a pod names. A node may not watch claims.
const (
	ConfigMapKind Kind = "ConfigMap"
	SecretKind    Kind = "Secret"
	ClaimKind     Kind = "PersistentVolumeClaim"
)

// Source names an object that a pod reads.
type Source struct {
	Kind            Kind
	Namespace, Name string
}

func (s Source) String() string { return fmt.Sprintf("%s %s/%s", s.Kind, s.Namespace, s.Name) }

func (s Source) notFound() error {
	return fmt.Errorf("%s %q not found", strings.ToLower(string(s.Kind)), s.Name)
}

func (s Source) get(ctx context.Context, client kube.CoreClient) (*Content, error) {
	var object runtime.Object
	var err error
	if s.Kind == SecretKind {
		object, err = client.CoreV1().Secrets(s.Namespace).Get(ctx, s.Name, metav1.GetOptions{})
	} else {
		object, err = client.CoreV1().ConfigMaps(s.Namespace).Get(ctx, s.Name, metav1.GetOptions{})
	}
	if apierrors.IsNotFound(err) {
		return &Content{}, nil
	}
	if err != nil {
		return nil, err
	}
	return contentOf(object), nil
}

func (s Source) listWatch(client kube.CoreClient) cache.ListerWatcherWithContext {
	byName := fields.OneTermEqualSelector(metav1.ObjectNameField, s.Name).String()
	if s.Kind == SecretKind {
		return cache.ToListerWatcherWithContext(kube.ListWatch(client, client.CoreV1().Secrets(s.Namespace), byName))
	}
	return cache.ToListerWatcherWithContext(kube.ListWatch(client, client.CoreV1().ConfigMaps(s.Namespace), byName))
}

// Content is all that is kept of a ConfigMap or a Secret. It is never modified.
type Content struct {
	exists, immutable bool
	data              map[string]string
	// binary is a ConfigMap's binaryData, which volumes see and variables do not.
	binary     map[string]string
	secretType v1.SecretType
}

func contentOf(object runtime.Object) *Content {
	switch o := object.(type) {
	case *v1.ConfigMap:
		return &Content{exists: true, immutable: isTrue(o.Immutable), data: o.Data, binary: asStrings(o.BinaryData)}
	case *v1.Secret:
		return &Content{exists: true, immutable: isTrue(o.Immutable), data: asStrings(o.Data), secretType: o.Type}
	}
	return &Content{}
}

// sameData is true of two nil contents, which stand for a source that could not be read.
func (c *Content) sameData(other *Content) bool {
	if c == nil || other == nil {
		return c == other
	}
	return c.exists == other.exists && maps.Equal(c.data, other.data) && maps.Equal(c.binary, other.binary)
}

func asStrings(data map[string][]byte) map[string]string {
	if len(data) == 0 {
		return nil
	}
	values := make(map[string]string, len(data))
	for key, value := range data {
		values[key] = string(value)
	}
	return values
}

func isTrue(flag *bool) bool { return flag != nil && *flag }

const (
	// watchLifetime, and up to as much again, bounds how long a dead connection can hide a change.
	watchLifetime = 10 * time.Minute
	// steadyWatch is how long a watch must last for the back-off to start again.
	steadyWatch = 10 * time.Second
)

// sourceWatch reports each state of one source. A client-go reflector would do, but
// its first list may be older than what a pod has read, and it has no quick retry.
type sourceWatch struct {
	source Source
	client kube.CoreClient
	log    *slog.Logger
	report func(*Content)
}

func (w *sourceWatch) run(ctx context.Context) {
	backoff, warned := outageBackoff(), false
	for {
		version, err := w.list(ctx)
		if err == nil {
			warned = false
			began := time.Now()
			err = w.watchFrom(ctx, version)
			if time.Since(began) > steadyWatch {
				backoff = outageBackoff()
			}
		}
		if ctx.Err() != nil {
			return
		}
		if err != nil && !warned && !apierrors.IsResourceExpired(err) {
			w.log.Warn("cannot watch a pod's source; retrying", "object", w.source.String(), "error", err)
			warned = true
		}
		if !kube.Sleep(ctx, backoff.Step()) {
			return
		}
	}
}

// list reports the present state, and returns the version at which a watch takes over without a gap.
func (w *sourceWatch) list(ctx context.Context) (string, error) {
	list, err := kube.Request(ctx, func(ctx context.Context) (runtime.Object, error) {
		return w.source.listWatch(w.client).ListWithContext(ctx, metav1.ListOptions{})
	})
	if err != nil {
		return "", err
	}
	items, err := meta.ExtractList(list)
	if err != nil {
		return "", err
	}
	present := &Content{}
	if len(items) > 0 {
		present = contentOf(items[0])
	}
	w.report(present)
	return meta.NewAccessor().ResourceVersion(list)
}

func (w *sourceWatch) watchFrom(ctx context.Context, version string) error {
	lifetime := wait.Jitter(watchLifetime, 1)
	ctx, cancel := context.WithTimeout(ctx, lifetime+kube.RequestTimeout)
	defer cancel()
	opts := metav1.ListOptions{ResourceVersion: version, TimeoutSeconds: new(int64(lifetime.Seconds()))}
	stream, err := w.source.listWatch(w.client).WatchWithContext(ctx, opts)
	if err != nil {
		return err
	}
	defer stream.Stop()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case event, open := <-stream.ResultChan():
			switch {
			case !open:
				return nil
			case event.Type == watch.Error:
				return apierrors.FromObject(event.Object)
			case event.Type == watch.Deleted:
				w.report(&Content{})
			case event.Type == watch.Added || event.Type == watch.Modified:
				w.report(contentOf(event.Object))
			}
		}
	}
}

// outageBackoff paces background retries. Its jitter is wide because many watches and tokens fail together.
func outageBackoff() wait.Backoff {
	return wait.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Jitter: 0.5, Cap: 15 * time.Second, Steps: math.MaxInt}
}
