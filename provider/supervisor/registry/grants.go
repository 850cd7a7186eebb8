package registry

import (
	"slices"
	"strings"
)

const (
	// Everyone is the grant on an image that was pulled without a pod's secret.
	Everyone = "*"
	// MaxGrants bounds what rotating secrets add; a forgotten one is checked with the registry again.
	MaxGrants = 200

	secretProof = "secret:"
)

// Grants stand for the credentials that have been shown to give access to an image in one
// repository, oldest first. They are never changed in place.
type Grants []string

// Allow reports whether a pod with these proofs may use the image.
func (g Grants) Allow(proofs ...string) bool {
	return slices.ContainsFunc(g, func(grant string) bool { return grant == Everyone || slices.Contains(proofs, grant) })
}

// With adds the proofs that are not allowed yet.
func (g Grants) With(proofs []string) (_ Grants, changed bool) {
	for _, proof := range proofs {
		if !g.Allow(proof) {
			g = slices.Concat(g, Grants{proof})
			changed = true
		}
	}
	return g[max(0, len(g)-MaxGrants):], changed
}

// WithoutHashes leaves out the hashes of credentials, against which a password could be guessed.
func (g Grants) WithoutHashes() Grants {
	return slices.DeleteFunc(slices.Clone(g), func(grant string) bool { return grant != Everyone && !strings.HasPrefix(grant, secretProof) })
}
