//! What programs may rely on that no signature shows. A break fails to compile.

use intact::mirror::{Client, Server};
use intact::*;

const fn crosses_threads<T: Send + Sync>() {}

const _: () = {
    crosses_threads::<(Job, Builder, Listener, Settings, Error, Counters, Status)>();
    crosses_threads::<(SendRequest<'_>, ReceiveRequest<'_>, Transfer<'_>)>();
    crosses_threads::<(
        Segment<'_>,
        RemoteSegment<'_>,
        ReadGuard<'_>,
        WriteGuard<'_>,
    )>();
    crosses_threads::<(Key, Block, Memory, Notification, Rights)>();
    crosses_threads::<(Client, Server)>();
    assert!(Key::MAX_LEN == 256);
};
