package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// objectKey names a ConfigMap or a Secret of the remote cluster.
type objectKey struct {
	kind            kind
	namespace, name string
}

func (k objectKey) path() string { return k.namespace + "/" + k.name }

// mirror is a ConfigMap or a Secret, whichever its key says.
type mirror struct {
	metav1.ObjectMeta
	text       map[string]string
	binary     map[string][]byte
	secretType v1.SecretType
}

func fromConfigMap(c *v1.ConfigMap) *mirror {
	return &mirror{ObjectMeta: c.ObjectMeta, text: c.Data, binary: c.BinaryData}
}

func fromSecret(s *v1.Secret) *mirror {
	return &mirror{ObjectMeta: s.ObjectMeta, binary: s.Data, secretType: s.Type}
}

func (m *mirror) digest() string {
	data, _ := json.Marshal(struct { // strings and bytes always encode
		Text   map[string]string `json:",omitempty"`
		Binary map[string][]byte `json:",omitempty"`
	}{m.text, m.binary})
	return hash(string(m.secretType), string(data))
}

// mirroredType keeps only the types that a kubelet tells apart. Others would have
// the remote control plane act on the Secret, as by filling in a token of its own.
func mirroredType(home v1.SecretType) v1.SecretType {
	if home == v1.SecretTypeDockerConfigJson || home == v1.SecretTypeDockercfg {
		return home
	}
	return v1.SecretTypeOpaque
}

// mirrorAll makes the pod's remote ConfigMaps and Secrets what they are at home. A
// fault with one holds up no other.
func (j *job) mirrorAll(ctx context.Context) error {
	type source struct {
		kind kind
		name string
	}
	var sources []source
	required := map[source]bool{}
	for _, ref := range referencesOf(&j.home.Spec) {
		s := source{ref.kind, *ref.name}
		if _, listed := required[s]; !listed {
			sources = append(sources, s)
		}
		required[s] = required[s] || !ref.optional
	}
	versions, errs := make([]string, len(sources)+1), make([]error, len(sources)+1)
	var running sync.WaitGroup
	for i, s := range sources {
		running.Go(func() { versions[i], errs[i] = j.mirrorSource(ctx, s.kind, s.name, required[s]) })
	}
	versions[len(sources)], errs[len(sources)] = j.mirrorFiles(ctx)
	running.Wait()

	// Resource versions, as a digest of the data would let whoever reads the pod guess at a Secret.
	mounted := []string{versions[len(sources)]}
	for _, ref := range volumeReferencesOf(&j.home.Spec) {
		mounted = append(mounted, versions[slices.Index(sources, source{ref.kind, *ref.name})])
	}
	err := errors.Join(errs...)
	j.stale, j.volumesVersion = err != nil, ""
	if len(mounted) > 1 || mounted[0] != "" {
		j.volumesVersion = hash(mounted...)
	}
	return err
}

// mirrorSource returns the mirror's resource version, as put does.
func (j *job) mirrorSource(ctx context.Context, k kind, name string, required bool) (string, error) {
	wanted, err := j.readSource(ctx, k, name)
	if err != nil {
		return "", inputError{err}
	}
	meta := j.owner.meta(j.home.Namespace, name, mirrorName(name))
	if wanted != nil {
		wanted.ObjectMeta = meta
	}
	version, err := j.put(ctx, objectKey{k, meta.Namespace, meta.Name}, wanted)
	if err != nil {
		return "", fmt.Errorf("cannot mirror %s %q: %w", k, name, err)
	}
	// Once the pod exists, the remote kubelet does what any would about a missing source.
	if wanted == nil && required && j.remote == nil {
		return "", inputError{fmt.Errorf("%s %q not found", k, name)}
	}
	return version, nil
}

func (j *job) readSource(ctx context.Context, k kind, name string) (*mirror, error) {
	if k == configMapKind {
		configMap, err := j.inputs.ConfigMap(ctx, name)
		if err != nil || configMap == nil {
			return nil, err
		}
		return fromConfigMap(configMap), nil
	}
	secret, err := j.inputs.Secret(ctx, name)
	if err != nil || secret == nil {
		return nil, err
	}
	return &mirror{binary: secret.Data, secretType: mirroredType(secret.Type)}, nil
}

func (j *job) mirrorFiles(ctx context.Context) (string, error) {
	data, err := homeFiles(ctx, j.home, j.inputs)
	switch {
	case err != nil:
		return "", inputError{err}
	case j.remote == nil && needsHosts(j.home, j.nodeSelector()):
		maps.Copy(data, hostsData(j.home, j.options.ClusterDomain, nil))
	case j.remote != nil && hasHosts(j.remote):
		maps.Copy(data, hostsData(j.home, j.options.ClusterDomain, hostsAddresses(j.remote)))
	case len(data) == 0:
		return "", nil
	}
	wanted := &mirror{ObjectMeta: j.owner.meta(j.home.Namespace, j.home.Name, filesName(j.home)), binary: data, secretType: v1.SecretTypeOpaque}
	wanted.Labels[uidKey] = string(j.home.UID)
	key := objectKey{secretKind, wanted.Namespace, wanted.Name}
	j.mu.Lock()
	j.live.uses.Insert(key)
	j.mu.Unlock()
	version, err := j.put(ctx, key, wanted)
	if err != nil {
		return "", fmt.Errorf("cannot mirror the pod's tokens and downward API files: %w", err)
	}
	return version, nil
}

// put makes the remote object as wanted and returns its resource version, or with nil deletes it.
func (j *job) put(ctx context.Context, key objectKey, wanted *mirror) (string, error) {
	space := j.spaceOf(j.s, key.namespace)
	if space == nil {
		return "", errNotYet
	}
	if version, shown := j.watchShows(space, key, wanted); shown && j.remote != nil {
		return version, nil
	}
	defer j.lock(key)()
	// Another pod that uses the object may have written it meanwhile.
	if version, shown := j.watchShows(space, key, wanted); shown {
		return version, nil
	}
	found, err := j.getMirror(ctx, key)
	switch {
	case err != nil:
		return "", err
	case found == nil && wanted == nil:
		return "", nil
	case found == nil:
	case !j.owner.owns(found):
		return "", notOurs(key.kind, key.path())
	case wanted == nil:
		return "", j.deleteMirror(ctx, key, found)
	case found.digest() == wanted.digest():
		return found.ResourceVersion, nil
	case found.secretType == wanted.secretType:
		wanted.ObjectMeta = found.ObjectMeta
		j.replaced.Set(mirrorVersion{key, found.ResourceVersion}, nil, tombstoneLife)
	default: // a Secret's type cannot change
		if err := j.deleteMirror(ctx, key, found); err != nil {
			return "", err
		}
	}
	version, err := j.writeMirror(ctx, key.kind, wanted)
	if apierrors.IsConflict(err) {
		return "", errNotYet
	}
	return version, err
}

// mirrorVersion is one state of a remote object.
type mirrorVersion struct {
	key     objectKey
	version string
}

// watchShows reports whether the watch has the object as wanted, and its resource version. If the watch
// is behind, its next event brings the pod back here. That is too late only for a new pod, which
// therefore trusts no version that we have replaced, and no absence.
func (j *job) watchShows(space mirrorStores, key objectKey, wanted *mirror) (string, bool) {
	seen := space.seen(key)
	if seen == nil || wanted == nil {
		return "", seen == nil && wanted == nil && j.remote != nil
	}
	_, replaced := j.replaced.Get(mirrorVersion{key, seen.ResourceVersion})
	return seen.ResourceVersion, seen.digest == wanted.digest() && (j.remote != nil || !replaced)
}

// release deletes a remote object that no pod uses.
func (c *cluster) release(ctx context.Context, s *session, key objectKey) error {
	// A pod names its objects before it takes this lock, so it is either counted here or writes them anew.
	defer c.lock(key)()
	c.mu.Lock()
	keep := s.spaces[key.namespace] == nil || len(c.usersOf(key)) > 0 // a namespace that is going takes all with it
	c.mu.Unlock()
	if keep {
		return nil
	}
	found, err := c.getMirror(ctx, key)
	if err != nil || found == nil || !c.owner.owns(found) {
		return err
	}
	if err = c.deleteMirror(ctx, key, found); err == nil {
		c.deleted.Set(found.UID, nil, tombstoneLife)
	}
	return err
}

// usersOf needs the lock.
func (c *cluster) usersOf(key objectKey) (users []*record) {
	for _, r := range c.pods {
		if !r.leaving && r.uses.Has(key) {
			users = append(users, r)
		}
	}
	return users
}

// sawMirror has a changed object's users look at it, and needs the lock.
func (c *cluster) sawMirror(key objectKey, seen *seenMirror, deleted bool) {
	// The deletion itself is news to a pod that came to use the object while it was being released.
	if _, removed := c.deleted.Get(seen.UID); removed && !deleted {
		return
	}
	var users []*record
	if uid := types.UID(seen.Labels[uidKey]); uid == "" {
		users = c.usersOf(key)
	} else if !deleted || c.pods[uid] != nil {
		users = []*record{c.recordOf(uid)}
		users[0].uses.Insert(key)
	}
	for _, r := range users {
		r.stale = true
		c.queue.Add(task{pod: r.home.UID})
	}
	if len(users) == 0 && !deleted {
		c.queue.Add(task{object: key})
	}
}

func (c *cluster) lock(key objectKey) (unlock func()) {
	c.objectLocks.LockKey(key.path())
	return func() { _ = c.objectLocks.UnlockKey(key.path()) }
}
