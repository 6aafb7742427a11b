//! Maven's `settings.xml`, which holds passwords beside the mirrors that a build needs.

use roxmltree::{Document, Node};

/// The elements that say where artifacts come from. `servers`, `proxies` and `properties` are not among them.
const PUBLIC: &str = "settings offline mirrors mirror mirrorOf blocked id url layout profiles profile activation \
                      activeByDefault activeProfiles activeProfile repositories repository pluginRepositories \
                      pluginRepository releases snapshots enabled updatePolicy pluginGroups pluginGroup";
const PRIVATE: &[&str] = &["server", "proxy", "properties"];

type PublicUrl<'a> = &'a dyn Fn(&str) -> Option<String>;

pub(super) struct Settings {
    /// The same without credentials.
    pub public: String,
    /// Whether that names a mirror or a repository.
    pub has_sources: bool,
    /// Whether the original may hold credentials.
    pub is_private: bool,
    pub local_repository: Option<String>,
}

impl Settings {
    pub fn read(text: &str, public_url: PublicUrl<'_>) -> Option<Self> {
        let document = Document::parse(text).ok()?;
        let is_private = |node: Node<'_, '_>| {
            PRIVATE.contains(&node.tag_name().name())
                || (node.is_text() && node.text().is_some_and(super::logins::has_login))
        };
        let public = copy(document.root_element(), public_url)?;
        let local = document.root_element().children().find(|it| it.has_tag_name("localRepository"));
        Some(Self {
            has_sources: public.contains("<url>"),
            public,
            is_private: document.descendants().any(is_private),
            local_repository: local.and_then(|it| it.text()).map(|it| it.trim().to_owned()),
        })
    }
}

/// An element whose URL cannot be shown is left out whole.
fn copy(element: Node<'_, '_>, public_url: PublicUrl<'_>) -> Option<String> {
    let name = PUBLIC.split(' ').find(|it| *it == element.tag_name().name())?;
    let text = element.text().unwrap_or_default().trim();
    let text = if name == "url" { public_url(text)? } else { text.to_owned() };
    let mut inner = text.replace('&', "&amp;").replace('<', "&lt;");
    for child in element.children().filter(Node::is_element) {
        match copy(child, public_url) {
            None if child.has_tag_name("url") => return None,
            copied => inner.extend(copied),
        }
    }
    Some(format!("<{name}>{inner}</{name}>\n"))
}
