package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

type mirrorKind string

const (
	configMapKind mirrorKind = "configmap"
	secretKind    mirrorKind = "secret"
)

func (k mirrorKind) resource() string { return string(k) + "s" }

// mirrorName differs from the home name, which the remote control plane may use too, as with kube-root-ca.crt.
func mirrorName(name string) string { return remoteapi.HashedName(name, "mirror", name) }

// mirrorKey names a ConfigMap or a Secret of the remote cluster.
type mirrorKey struct {
	kind            mirrorKind
	namespace, name string
}

func (k mirrorKey) path() string { return k.namespace + "/" + k.name }

type mirrorVersion struct {
	key             mirrorKey
	resourceVersion string
}

// mirrorObject is a ConfigMap or a Secret, whichever its key says.
type mirrorObject struct {
	metav1.ObjectMeta
	text       map[string]string
	binary     map[string][]byte
	secretType v1.SecretType
}

// mirrorSummary is a mirrorObject in the watch's cache, with a digest in place of the data.
type mirrorSummary struct {
	metav1.ObjectMeta
	digest string
}

func asMirror(object runtime.Object) *mirrorObject {
	if configMap, ok := object.(*v1.ConfigMap); ok {
		return &mirrorObject{ObjectMeta: configMap.ObjectMeta, text: configMap.Data, binary: configMap.BinaryData}
	}
	secret := object.(*v1.Secret)
	return &mirrorObject{ObjectMeta: secret.ObjectMeta, binary: secret.Data, secretType: secret.Type}
}

func (m *mirrorObject) as(kind mirrorKind) runtime.Object {
	if kind == configMapKind {
		return &v1.ConfigMap{ObjectMeta: m.ObjectMeta, Data: m.text, BinaryData: m.binary}
	}
	return &v1.Secret{ObjectMeta: m.ObjectMeta, Data: m.binary, Type: m.secretType}
}

func (m *mirrorObject) digest() string {
	data, _ := json.Marshal(struct { // strings and bytes always encode
		Text   map[string]string `json:",omitempty"`
		Binary map[string][]byte `json:",omitempty"`
	}{m.text, m.binary})
	return remoteapi.Hash(string(m.secretType), string(data))
}

func (m *mirrorObject) summary() *mirrorSummary {
	summary := &mirrorSummary{ObjectMeta: remoteapi.Identity(m), digest: m.digest()}
	summary.Labels = m.Labels
	return summary
}

// mirroredType keeps only the types that a kubelet tells apart. The remote control
// plane acts on other types, for example by filling in a service account token of its own.
func mirroredType(home v1.SecretType) v1.SecretType {
	if home == v1.SecretTypeDockerConfigJson || home == v1.SecretTypeDockercfg {
		return home
	}
	return v1.SecretTypeOpaque
}

// readHomeObject returns nil if the home cluster has no such object.
func readHomeObject(ctx context.Context, in provider.Inputs, kind mirrorKind, name string) (*mirrorObject, error) {
	if kind == configMapKind {
		configMap, err := in.ConfigMap(ctx, name)
		if err != nil || configMap == nil {
			return nil, err
		}
		return asMirror(configMap), nil
	}
	secret, err := in.Secret(ctx, name)
	if err != nil || secret == nil {
		return nil, err
	}
	return &mirrorObject{binary: secret.Data, secretType: mirroredType(secret.Type)}, nil
}

// syncMirrors makes the pod's remote ConfigMaps and Secrets match those at home. A failure of one does not block the others.
func (s *podSync) syncMirrors(ctx context.Context) error {
	refs := referencesOf(s.pod.home).distinct()
	versions, errs := make([]string, len(refs)), make([]error, len(refs))
	var running sync.WaitGroup
	for i, ref := range refs {
		running.Go(func() { versions[i], errs[i] = s.syncReference(ctx, ref) })
	}
	filesVersion, err := s.syncFiles(ctx)
	running.Wait()
	err = errors.Join(append(errs, err)...)
	s.mirrorsStale = err != nil

	// These are resource versions, because a digest of the data would let whoever reads the pod guess at a Secret.
	mounted := []string{filesVersion}
	for _, ref := range volumeReferencesOf(s.pod.home) {
		mounted = append(mounted, versions[slices.IndexFunc(refs, ref.sameObject)])
	}
	s.tracked.volumesVersion = ""
	if len(mounted) > 1 || filesVersion != "" {
		s.tracked.volumesVersion = remoteapi.Hash(mounted...)
	}
	return err
}

// syncReference mirrors one home object, and returns the mirror's resource version.
func (s *podSync) syncReference(ctx context.Context, ref reference) (string, error) {
	name := *ref.name
	wanted, err := readHomeObject(ctx, s.inputs, ref.kind, name)
	if err != nil {
		return "", homeError{err}
	}
	meta := s.cluster.owner.ObjectMeta(s.pod.home.Namespace, name, mirrorName(name))
	if wanted != nil {
		wanted.ObjectMeta = meta
	}
	version, err := s.applyMirror(ctx, mirrorKey{ref.kind, meta.Namespace, meta.Name}, wanted)
	if err != nil {
		return "", fmt.Errorf("cannot mirror %s %q: %w", ref.kind, name, err)
	}
	// Once the pod exists, the remote kubelet deals with a missing object as any kubelet would.
	if wanted == nil && !ref.optional && s.pod.remote == nil {
		return "", homeError{fmt.Errorf("%s %q not found", ref.kind, name)}
	}
	return version, nil
}

// syncFiles writes the pod's own Secret, if it needs one, and returns its resource version.
func (s *podSync) syncFiles(ctx context.Context) (string, error) {
	c, home, remote := s.cluster, s.pod.home, s.pod.remote
	data, err := homeFiles(ctx, home, s.inputs)
	switch {
	case err != nil:
		return "", homeError{err}
	case remote == nil && needsHosts(home, c.nodeSelector(), c.exports.AwaitsAddress(home)):
		maps.Copy(data, hostsData(home, c.settings.clusterDomain, nil))
	case remote != nil && hasHosts(remote):
		maps.Copy(data, hostsData(home, c.settings.clusterDomain, hostsAddresses(remote)))
	case len(data) == 0:
		return "", nil
	}
	wanted := &mirrorObject{ObjectMeta: c.owner.ObjectMeta(home.Namespace, home.Name, filesSecretName(home)), binary: data, secretType: v1.SecretTypeOpaque}
	wanted.Labels[uidKey] = string(home.UID)
	key := mirrorKey{secretKind, wanted.Namespace, wanted.Name}
	c.mu.Lock()
	s.tracked.mirrors.Insert(key)
	c.mu.Unlock()
	version, err := s.applyMirror(ctx, key, wanted)
	if err != nil {
		return "", fmt.Errorf("cannot mirror the pod's tokens and downward API files: %w", err)
	}
	return version, nil
}

// applyMirror creates or updates the remote object, and returns its resource version. If wanted is nil, it deletes the object.
func (s *podSync) applyMirror(ctx context.Context, key mirrorKey, wanted *mirrorObject) (string, error) {
	c := s.cluster
	caches := c.cachedMirrors(s.conn, key.namespace)
	if caches == nil {
		return "", provider.ErrAgain
	}
	if version, current := s.cacheIsCurrent(caches, key, wanted); current && s.pod.remote != nil {
		return version, nil
	}
	defer c.lockMirror(key)()
	// Another pod that uses the object may have written it meanwhile.
	if version, current := s.cacheIsCurrent(caches, key, wanted); current {
		return version, nil
	}
	found, err := c.getMirror(ctx, key)
	switch {
	case err != nil, found == nil && wanted == nil:
		return "", err
	case found == nil:
	case !c.owner.Owns(found):
		return "", remoteapi.NotOwned(string(key.kind), key.path())
	case wanted == nil:
		return "", c.deleteMirror(ctx, key, found)
	case found.digest() == wanted.digest():
		return found.ResourceVersion, nil
	case found.secretType == wanted.secretType:
		wanted.ObjectMeta = found.ObjectMeta
		c.replacedVersions.Set(mirrorVersion{key, found.ResourceVersion}, nil, tombstoneTTL)
	default: // a Secret's type cannot change
		if err := c.deleteMirror(ctx, key, found); err != nil {
			return "", err
		}
	}
	return c.writeMirror(ctx, key, wanted)
}

// cacheIsCurrent reports whether the cached object matches wanted, and returns its resource version. If the
// cache is stale, the watch's next event requeues the pod. That is too late for a remote pod that is about
// to be created, so before creation neither a cache miss nor a version that we have replaced is trusted.
func (s *podSync) cacheIsCurrent(caches mirrorCaches, key mirrorKey, wanted *mirrorObject) (string, bool) {
	cached, created := caches[key.kind].Get(key.namespace, key.name), s.pod.remote != nil
	if cached == nil || wanted == nil {
		return "", cached == nil && wanted == nil && created
	}
	_, replaced := s.cluster.replacedVersions.Get(mirrorVersion{key, cached.ResourceVersion})
	return cached.ResourceVersion, cached.digest == wanted.digest() && (created || !replaced)
}

func (c *cluster) deleteMirrorIfUnused(ctx context.Context, conn *connection, key mirrorKey) error {
	// A pod registers its mirrors before it takes this lock, so it is either counted here or recreates them.
	defer c.lockMirror(key)()
	c.mu.Lock()
	keep := conn.namespaces[key.namespace] == nil || len(c.podsUsingLocked(key)) > 0 // a terminating namespace deletes its own objects
	c.mu.Unlock()
	if keep {
		return nil
	}
	found, err := c.getMirror(ctx, key)
	if err != nil || found == nil || !c.owner.Owns(found) {
		return err
	}
	if err = c.deleteMirror(ctx, key, found); err == nil {
		c.deletedUIDs.Set(found.UID, nil, tombstoneTTL)
	}
	return err
}

func (c *cluster) podsUsingLocked(key mirrorKey) (users []*trackedPod) {
	for _, p := range c.pods {
		if p.state != podRemoving && p.mirrors.Has(key) {
			users = append(users, p)
		}
	}
	return users
}

// observeMirrorLocked queues the pods that use a changed object, or the object itself if there are none.
func (c *cluster) observeMirrorLocked(kind mirrorKind, summary *mirrorSummary, change remoteapi.Change) {
	key, deleted := mirrorKey{kind, summary.Namespace, summary.Name}, change == remoteapi.Deleted
	// Our own deletion still matters to a pod that began to use the object meanwhile.
	if _, removed := c.deletedUIDs.Get(summary.UID); removed && !deleted {
		return
	}
	var users []*trackedPod
	if uid := types.UID(summary.Labels[uidKey]); uid == "" {
		users = c.podsUsingLocked(key)
	} else if !deleted || c.pods[uid] != nil {
		users = []*trackedPod{c.trackLocked(uid)}
		users[0].mirrors.Insert(key)
	}
	for _, p := range users {
		c.resyncLocked(p)
	}
	if len(users) == 0 && !deleted {
		c.queue.Add(queueKey{mirror: key})
	}
}

func (c *cluster) lockMirror(key mirrorKey) (unlock func()) {
	c.mirrorLocks.LockKey(key.path())
	return func() { _ = c.mirrorLocks.UnlockKey(key.path()) }
}

func (c *cluster) mirrorRequest(method string, key mirrorKey) *rest.Request {
	return c.client.Core.RESTClient().Verb(method).Namespace(key.namespace).Resource(key.kind.resource())
}

// getMirror returns nil if the server has no such object.
func (c *cluster) getMirror(ctx context.Context, key mirrorKey) (*mirrorObject, error) {
	found := (&mirrorObject{}).as(key.kind)
	if err := c.mirrorRequest(http.MethodGet, key).Name(key.name).Do(ctx).Into(found); err != nil {
		return nil, remoteapi.IgnoreAbsent(err)
	}
	return asMirror(found), nil
}

// writeMirror updates an object that has a resource version, and creates any other. It returns the new version.
func (c *cluster) writeMirror(ctx context.Context, key mirrorKey, wanted *mirrorObject) (string, error) {
	request := c.mirrorRequest(http.MethodPost, key)
	if wanted.ResourceVersion != "" {
		request = c.mirrorRequest(http.MethodPut, key).Name(key.name)
	}
	written := (&mirrorObject{}).as(key.kind)
	err := request.Body(wanted.as(key.kind)).Do(ctx).Into(written)
	if apierrors.IsConflict(err) {
		return "", provider.ErrAgain
	}
	return asMirror(written).ResourceVersion, err
}

func (c *cluster) deleteMirror(ctx context.Context, key mirrorKey, found *mirrorObject) error {
	c.replacedVersions.Set(mirrorVersion{key, found.ResourceVersion}, nil, tombstoneTTL)
	ifUnchanged := &metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &found.UID, ResourceVersion: &found.ResourceVersion}}
	return remoteapi.IgnoreAbsent(c.mirrorRequest(http.MethodDelete, key).Name(key.name).Body(ifUnchanged).Do(ctx).Error())
}
