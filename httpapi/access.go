package httpapi

import (
	"cmp"
	"context"
	"net/http"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
)

// Auth decides who a client of the kubelet API is, and what it may do. Its calls have a time limit.
type Auth interface {
	// Authenticate returns nil for an unknown client, and removes any token from the request.
	Authenticate(*http.Request) (*authenticationv1.UserInfo, error)
	Authorize(context.Context, *authenticationv1.UserInfo, authorizationv1.ResourceAttributes) (allowed bool, err error)
}

// access is the permission on this Node that a route needs.
type access struct {
	// verb follows the HTTP method if empty.
	verb string
	// subresources are tried in order, and one is enough.
	subresources []string
}

func anyOf(subresources ...string) access { return access{subresources: subresources} }

type userKey struct{}

func (k *kubelet) authenticated(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		user, err := k.Auth.Authenticate(r)
		if err != nil {
			k.Log.WarnContext(r.Context(), "kubelet API client not authenticated", "address", r.RemoteAddr, "error", err)
		}
		if err != nil || user == nil {
			k.refuse(w, r, refusef(http.StatusUnauthorized, "Unauthorized"))
			return
		}
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), userKey{}, user)))
	})
}

func (k *kubelet) authorize(r *http.Request, need access) error {
	user := r.Context().Value(userKey{}).(*authenticationv1.UserInfo)
	verb := cmp.Or(need.verb, verbOf(r.Method))
	for _, subresource := range need.subresources {
		allowed, err := k.Auth.Authorize(r.Context(), user, authorizationv1.ResourceAttributes{
			Verb: verb, Version: "v1", Resource: "nodes", Subresource: subresource, Name: k.NodeName,
		})
		if err != nil {
			k.logFailure(r, err)
			return refusef(http.StatusInternalServerError, "Authorization error (user=%s, verb=%s, resource=nodes, subresource=%s)", user.Username, verb, subresource)
		}
		if allowed {
			return nil
		}
	}
	return refusef(http.StatusForbidden, "Forbidden (user=%s, verb=%s, resource=nodes, subresource(s)=%v)", user.Username, verb, need.subresources)
}

func verbOf(method string) string {
	return map[string]string{
		http.MethodGet: "get", http.MethodPost: "create", http.MethodPut: "update", http.MethodPatch: "patch", http.MethodDelete: "delete",
	}[method]
}
