//go:build linux

package csi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

const tokensKey = "csi.storage.k8s.io/serviceAccount.tokens"

// policy is what the cluster says of a driver.
type policy struct {
	storagev1.CSIDriverSpec
	// cluster is nil if this is only last known.
	cluster provider.Storage
}

// lookUp reads the volume's CSIDriver. With no API server, it goes by the one that was last used.
func (m *Manager) lookUp(ctx context.Context, s source, in provider.Inputs) (policy, error) {
	ctx, cancel := context.WithTimeout(ctx, m.timing.cluster)
	defer cancel()
	if cluster := m.host.Storage; cluster != nil && !in.LastKnown() {
		switch driver, err := cluster.Driver(ctx, s.Driver); {
		case errors.Is(err, provider.ErrNoCluster):
		case err != nil:
			return policy{}, fmt.Errorf("reading CSIDriver %s: %w", s.Driver, err)
		default:
			return policy{ptr.Deref(driver, storagev1.CSIDriver{}).Spec, cluster}, s.checkMode(driver)
		}
	}
	return m.store.lastPolicy(s)
}

func (s *store) lastPolicy(v source) (policy, error) {
	last, err := s.lastDriver(v.Driver)
	if err != nil {
		return policy{}, needsCluster("the node has no record of CSIDriver " + v.Driver)
	}
	return policy{CSIDriverSpec: last}, v.checkMode(&storagev1.CSIDriver{Spec: last})
}

func needsCluster(why string) error { return errors.New("waiting for the API server: " + why) }

func (p policy) attaches(s source) bool { return s.isPersistent() && ptr.Deref(p.AttachRequired, true) }

// checkOffline says why the volume cannot be mounted for want of the API server.
func (p policy) checkOffline(s source) error {
	switch {
	case p.cluster != nil:
		return nil
	case p.attaches(s):
		return needsCluster("the volume must be attached, and may be another node's by now")
	case s.stageSecret != nil || s.publishSecret != nil:
		return needsCluster("the volume needs a Secret, and those of CSI volumes are not kept on disk")
	case len(p.TokenRequests) > 0:
		return needsCluster("driver " + s.Driver + " needs a service-account token")
	default:
		return nil
	}
}

// clusterInputs is what a driver's calls take from the cluster. None of it may reach the disk.
type clusterInputs struct {
	publishContext, volumeContext map[string]string
	stageSecrets, publishSecrets  map[string]string
	// withheld has each value that an error must not quote.
	withheld []string
}

// fetch waits for the volume's attachment, and reads its Secrets and tokens.
func (m *Manager) fetch(ctx context.Context, s source, p policy, stage bool) (in clusterInputs, err error) {
	ctx, cancel := context.WithTimeout(ctx, m.timing.cluster)
	defer cancel()
	if p.attaches(s) {
		if in.publishContext, err = p.cluster.AwaitAttachment(ctx, s.CSIVolume); err != nil {
			return in, err
		}
	}
	if stage {
		if in.stageSecrets, err = p.secret(ctx, "NodeStageSecretRef", s.stageSecret); err != nil {
			return in, err
		}
	}
	if in.publishSecrets, err = p.secret(ctx, "NodePublishSecretRef", s.publishSecret); err != nil {
		return in, err
	}
	in.withheld = append(values(in.stageSecrets), values(in.publishSecrets)...)
	in.volumeContext = s.volumeContext(p.CSIDriverSpec)
	return in, in.addTokens(ctx, s.pod, p)
}

func values(secrets map[string]string) []string { return slices.Collect(maps.Values(secrets)) }

func (p policy) secret(ctx context.Context, field string, ref *v1.SecretReference) (map[string]string, error) {
	secrets := map[string]string{}
	if ref == nil {
		return secrets, nil
	}
	data, err := p.cluster.Secret(ctx, *ref)
	if err != nil {
		return nil, fmt.Errorf("fetching %s %s/%s failed: %w", field, ref.Namespace, ref.Name, err)
	}
	maps.Copy(secrets, data)
	return secrets, nil
}

func (in *clusterInputs) addTokens(ctx context.Context, pod *v1.Pod, p policy) error {
	if len(p.TokenRequests) == 0 {
		return nil
	}
	tokens := map[string]authenticationv1.TokenRequestStatus{}
	for _, request := range p.TokenRequests {
		token, err := p.cluster.Token(ctx, pod, request)
		if err != nil {
			return fmt.Errorf("fetching a service-account token for the audience %q failed: %w", request.Audience, err)
		}
		tokens[request.Audience] = token
		in.withheld = append(in.withheld, token.Token)
	}
	encoded, err := json.Marshal(tokens)
	if ptr.Deref(p.ServiceAccountTokenInSecrets, false) {
		in.publishSecrets[tokensKey] = string(encoded)
	} else {
		in.volumeContext[tokensKey] = string(encoded)
	}
	return err
}
