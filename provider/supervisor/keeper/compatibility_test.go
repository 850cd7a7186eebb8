package keeper

import (
	"encoding/json"
	"strings"
	"testing"
)

// Each line has every field, under the name that released keepers use, so a renamed field is
// lost on the way. Lines may gain fields, but none may be renamed or removed.
func TestReleasedMessagesAndRecordsKeepTheirNames(t *testing.T) {
	const when, process = `"2026-01-02T15:04:05Z"`, `{"pid":7,"start":8}`
	roundTrip[Hello](t, `{"version":1,"pid":7}`)
	roundTrip[Request](t, `{"version":1,"op":"start-container","id":"a","task":{
		"command":{"args":["c2g="],"env":["QT1i"],"dir":"/","user":{"uid":1,"gid":2,"groups":[3]},"noNewPrivileges":true},
		"marker":"A=b","stdin":true,"stdinOnce":true,"tty":true,"logPath":"/log","logMaxSize":4,"logMaxFiles":5,
		"confidential":true,"bundle":"/bundle","runtimePatience":6},"signal":9,"stdin":true}`)
	roundTrip[ChangeFrame](t, `{"id":"a"}`)
	roundTrip[InputFrame](t, `{"data":"c2g=","eof":true,"width":80,"height":24}`)
	roundTrip[OutputFrame](t, `{"stream":"stdout","data":"c2g=","end":{"error":"no","notFound":true,"notRunning":true}}`)
	roundTrip[RunRecord](t, `{"format":1,"bootID":"b","process":`+process+`,"startedAt":`+when+`,"marker":"A=b",
		"stdinOnce":true,"tty":true,"logPath":"/log","logMaxSize":4,"logMaxFiles":5,"container":true,"confidential":true}`)
	roundTrip[ExitRecord](t, `{"format":1,"startedAt":`+when+`,"finishedAt":`+when+`,"exitCode":3,"lost":true,"startError":"no"}`)
	roundTrip[RuntimeRecord](t, `{"format":1,"args":["c2g="],"env":["QT1i"],"bundle":"/bundle","patience":6}`)
	roundTrip[InitRecord](t, `{"format":1,"process":`+process+`}`)
}

func roundTrip[T any](t *testing.T, line string) {
	t.Helper()
	var value T
	check(t, json.Unmarshal([]byte(line), &value))
	if got, want := string(must(json.Marshal(value))), strings.Join(strings.Fields(line), ""); got != want {
		t.Errorf("%T:\n got %s\nwant %s", value, got, want)
	}
}
